// The vector primitives of portable.cpp for AVX-512 without VNNI, as in Skylake's Xeons. Its sums are AVX2's.
#include "whole512.h"

namespace tokenleap {
namespace {

constexpr int kMaxRegisterRows = 8, kRowsAtOnce = 4, kMaxAccumulators = 16;
constexpr size_t kPrefetchL1 = 1024, kPrefetchL2 = 8192;
constexpr Dot kDot = Dot::kNarrow;

ALWAYS_INLINE Dots dot_add(Dots dots, Bytes weights, const int8_t* codes, int step) {
  int32_t word;
  std::memcpy(&word, codes + 4 * step, sizeof word);
  __m512i sums = _mm512_add_epi16(dots.v, _mm512_maddubs_epi16(weights.v, _mm512_set1_epi32(word)));
  // This barrier keeps the compiler from regrouping the sums, which spills every product.
  if (step) asm("" : "+v"(sums));
  return {sums};
}
ALWAYS_INLINE Dots widened(Dots dots) { return {_mm512_madd_epi16(dots.v, _mm512_set1_epi16(1))}; }
ALWAYS_INLINE Dots operator+(Dots x, Dots y) { return {_mm512_add_epi32(x.v, y.v)}; }

#include "../kernels/table.h"

}  // namespace

const Kernels kAvx512Bw = make_table("avx512bw");

}  // namespace tokenleap
