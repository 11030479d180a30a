// The vector primitives of portable.cpp for 64-bit Arm with the dot-product extension.
#include "neon.h"

namespace tokenleap {
namespace {

#include "../kernels/table.h"

}  // namespace

const Kernels kNeon = make_table("neon");

}  // namespace tokenleap
