// The vector primitives of portable.cpp for AVX-512 with VNNI.
#include "whole512.h"

namespace tokenleap {
namespace {

constexpr int kMaxRegisterRows = 8, kRowsAtOnce = 4, kMaxAccumulators = 16;
constexpr size_t kPrefetchL1 = 1024, kPrefetchL2 = 8192;  // on Zen 4, a fifth faster at four rows than any one distance
constexpr Dot kDot = Dot::kUnsigned;

ALWAYS_INLINE Dots dot_add(Dots dots, Bytes weights, const int8_t* codes, int step) {
  // From the intrinsic, GCC makes a separate broadcast and copies the sum.
  asm("vpdpbusd %2%{1to16%}, %1, %0"
      : "+v"(dots.v)
      : "v"(weights.v), "m"(*reinterpret_cast<const int8_t (*)[4]>(codes + 4 * step)));
  return dots;
}

#include "../kernels/table.h"

}  // namespace

const Kernels kAvx512 = make_table("avx512");

}  // namespace tokenleap
