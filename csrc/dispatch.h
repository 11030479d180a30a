#pragma once

#include <vector>

#include "kernels.h"

namespace tokenleap {

// The kernel tables that this processor and operating system can run, fastest first.
std::vector<const Kernels*> usable_kernels();

// Whether this processor multiplies 512-bit vectors faster than it broadcasts values into them.
bool slow_broadcasts();

}  // namespace tokenleap
