// The vector primitives of portable.cpp for AVX2 with FMA and F16C.
#include "pairs256.h"

namespace tokenleap {
namespace {

constexpr int kMaxRegisterRows = 6, kRowsAtOnce = 4, kMaxAccumulators = 4;
constexpr size_t kPrefetchL1 = 3072, kPrefetchL2 = 0, kPrefetchPerStream = 1280;  // measured on Zen 3
constexpr Dot kDot = Dot::kNarrow;

// `Dots` has two 16-bit sums per output: of the first and the last two inputs of each step. They may wrap on the way,
// but with the offset taken off they end within 16 x 16 x 127 (or 8 x 32 x 127, or 255 x 128), so widening is needed
// only once per part.
ALWAYS_INLINE int32_t dots_start(Floats codes, int offset) {
  const __m128 four = fold(codes.a + codes.b);
  const __m128i pairs = _mm_cvtps_epi32(_mm_hadd_ps(four, four));
  return _mm_cvtsi128_si32(_mm_mullo_epi16(_mm_packs_epi32(pairs, pairs), _mm_set1_epi16(short(-offset))));
}
// For 8-bit weights: the magnitude to map to 127 when quantising 16 inputs. After rounding, a pair of one sign then
// adds up to at most 128, so that its product does not saturate, and the magnitudes that enter one sum to at most 255.
ALWAYS_INLINE float overflow_safe_peak(Floats x) {
  const auto size = [](__m256 v) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), v); };
  const __m256 a = size(x.a), b = size(x.b), pairs = size(_mm256_hadd_ps(x.a, x.b));
  const __m128 four = fold(a + b), sums = _mm_hadd_ps(four, four) * _mm_set1_ps(127.f / 251);
  return max_of(_mm256_max_ps(_mm256_max_ps(_mm256_max_ps(a, b), pairs), _mm256_set_m128(sums, sums)));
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
