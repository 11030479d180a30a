// The vocabulary of portable.cpp for AVX2 with FMA and F16C.
#include "pairs256.h"

namespace tokenleap {
namespace {

constexpr int kFewRows = 5, kRowsAtOnce = 4, kSums = 4;
constexpr size_t kFetchNear = 3072, kFetchFar = 0;  // measured on Zen 3
constexpr Dot kDot = Dot::kNarrow;

// `Dots` has two 16-bit sums an output: of the first and the last two inputs of each step. They may wrap on the way,
// but with the offset taken off they end within 16 x 16 x 127 (or 8 x 32 x 127), so widening is needed only once a
// part.
ALWAYS_INLINE int32_t dots_start(Floats codes, int offset) {
  const __m128 four = fold(codes.a + codes.b);
  const __m128i pairs = _mm_cvtps_epi32(_mm_hadd_ps(four, four));
  return _mm_cvtsi128_si32(_mm_mullo_epi16(_mm_packs_epi32(pairs, pairs), _mm_set1_epi16(short(-offset))));
}
ALWAYS_INLINE Dots dot_add(Dots dots, Bytes weights, const int8_t* inputs) {
  const __m256i x = broadcast4(inputs);
  __m256i a = _mm256_add_epi16(dots.a, _mm256_maddubs_epi16(weights.a, x));
  __m256i b = _mm256_add_epi16(dots.b, _mm256_maddubs_epi16(weights.b, x));
  asm("" : "+x"(a), "+x"(b));  // keeps the compiler from regrouping the sums, which spills every product
  return {a, b};
}
ALWAYS_INLINE Floats to_floats(Dots dots) {
  const __m256i ones = _mm256_set1_epi16(1);
  return {_mm256_cvtepi32_ps(_mm256_madd_epi16(dots.a, ones)), _mm256_cvtepi32_ps(_mm256_madd_epi16(dots.b, ones))};
}

#include "../kernels/table.h"

}  // namespace

const Kernels kAvx2 = make_table("avx2");

}  // namespace tokenleap
