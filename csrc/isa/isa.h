// What the files of this folder share.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "../kernels.h"

// Forced inlining keeps a tile's sums in registers. Plain loops gain nothing from it, and take minutes to compile.
#ifdef PLAIN_LOOPS
#define LAMBDA_INLINE
#define ALWAYS_INLINE inline
#define UNROLL
#else
#define LAMBDA_INLINE __attribute__((always_inline))
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NEVER_UNROLL _Pragma("GCC unroll 1")
#define NEVER_INLINE __attribute__((noinline))

namespace tokenleap {

// What a set's `dot_add` can take as weights.
enum class Dot {
  // Weights are unsigned bytes, and sums are 16 bits wide. Such a set also defines `widened`, and + of its results.
  kNarrow,
  kUnsigned,  // Weights are unsigned bytes.
  kSigned,    // Weights are signed bytes.
};

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512Bw, kAvx512, kNeon, kI8mm;

}  // namespace tokenleap
