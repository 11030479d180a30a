// The vector primitives of portable.cpp for AVX2 with FMA and F16C.
#include "pairs256.h"

namespace tokenleap {
namespace {

constexpr int kMaxRegisterRows = 6, kRowsAtOnce = 4, kMaxAccumulators = 4;
constexpr size_t kPrefetchL1 = 3072, kPrefetchL2 = 0;  // These distances were measured on Zen 3.
constexpr Dot kDot = Dot::kNarrow;

// `Dots` has two 16-bit sums per output: of the first and the last two inputs of each step. They may wrap on the way,
// but with the offset taken off they end within 16 bits, as kernels/activations.h sees to.
ALWAYS_INLINE Dots dot_add(Dots dots, Bytes weights, const int8_t* codes, int step) {
  const __m256i x = broadcast4(codes + 4 * step);
  __m256i a = _mm256_add_epi16(dots.a, _mm256_maddubs_epi16(weights.a, x));
  __m256i b = _mm256_add_epi16(dots.b, _mm256_maddubs_epi16(weights.b, x));
  asm("" : "+x"(a), "+x"(b));  // This barrier keeps the compiler from regrouping the sums, which spills every product.
  return {a, b};
}
ALWAYS_INLINE Dots widened(Dots dots) {
  const __m256i ones = _mm256_set1_epi16(1);
  return {_mm256_madd_epi16(dots.a, ones), _mm256_madd_epi16(dots.b, ones)};
}
ALWAYS_INLINE Dots operator+(Dots x, Dots y) { return {_mm256_add_epi32(x.a, y.a), _mm256_add_epi32(x.b, y.b)}; }

#include "../kernels/table.h"

}  // namespace

const Kernels kAvx2 = make_table("avx2");

}  // namespace tokenleap
