#include <algorithm>
#include <stdexcept>

#include "half.h"
#include "matrix.h"

namespace tokenleap {
namespace {

// The nearest whole number in [low, high]; `low` for NaN.
float nearest(float x, float low, float high) {
  x = x + 0x1.8p23f - 0x1.8p23f;
  x = x > low ? x : low;
  return x < high ? x : high;
}

float extreme_of(const float* x) {
  float extreme = 0.f;
  for (int i = 0; i < kGroup; ++i) extreme = std::fabs(x[i]) > std::fabs(extreme) ? x[i] : extreme;
  return extreme;
}

// Stores the scale, and returns the inverse of what was stored.
float put_scale(float scale, uint8_t* out) {
  const Half half = float_to_half(scale);
  std::memcpy(out, &half, sizeof half);
  return half_to_float(half) != 0.f ? 1.f / half_to_float(half) : 0.f;
}

void round_to_8_bits(const float* x, uint8_t* out) {
  const float inverse = put_scale(std::fabs(extreme_of(x)) / 127.f, out);
  for (int i = 0; i < kGroup; ++i) out[2 + i] = uint8_t(int(nearest(x[i] * inverse, -127.f, 127.f)));
}

// The usual scale maps the extreme value to the lowest code. This tries its neighbours too, each refitted by least
// squares. At four bits, an error counts by the square of its weight: plain least squares clips the largest weights,
// which costs a model more than the smaller error gains.
template <int Bits>
float best_scale(const float* x) {
  constexpr float kLowest = -(1 << (Bits - 1));
  const float extreme = extreme_of(x);
  float best = 0.f, best_fit = 0.f;
  if (std::fabs(extreme) < 1e-20f) return 0.f;
  float importance[kGroup];
  for (int i = 0; i < kGroup; ++i) importance[i] = Bits == 4 ? (x[i] / extreme) * (x[i] / extreme) : 1.f;
  for (float limit : {8.f, 7.f, 7.33f, 7.67f, 8.33f, 8.67f, 9.f}) {
    const float inverse = (kLowest + 8.f - limit) / extreme;
    float products[4] = {}, squares[4] = {};
    for (int i = 0; i < kGroup; i += 4) {
#pragma GCC unroll 1
      for (int j = 0; j < 4; ++j) {
        const float code = nearest(x[i + j] * inverse, kLowest, -kLowest - 1.f);
        products[j] += importance[i + j] * code * x[i + j];
        squares[j] += importance[i + j] * code * code;
      }
    }
    const float product = products[0] + products[1] + products[2] + products[3];
    const float scale = product / (squares[0] + squares[1] + squares[2] + squares[3]);
    if (scale * product > best_fit) {
      best_fit = scale * product;
      best = scale;
    }
  }
  return best;
}

// The scale, any fifth bits, and then the nibbles of the inputs i and i + 16 in byte i.
template <int Bits>
void round_to_few_bits(const float* x, uint8_t* out) {
  constexpr int kOffset = 1 << (Bits - 1);
  const float inverse = put_scale(best_scale<Bits>(x), out);
  const auto code = [&](int i) { return int(nearest(x[i] * inverse, -kOffset, kOffset - 1)) + kOffset; };
  uint8_t *fifth = out + 2, *nibbles = fifth + (Bits - 4) * kGroup / 8;
  std::fill(fifth, nibbles, 0);
  for (int i = 0; Bits == 5 && i < kGroup; ++i) fifth[i / 8] |= code(i) >> 4 << i % 8;
  for (int i = 0; i < kGroup / 2; ++i) nibbles[i] = uint8_t((code(i) & 15) | code(i + kGroup / 2) << 4);
}

}  // namespace

void quantize(Pool& pool, const MatrixShape& shape, const float* values, uint8_t* rows) {
  const Format format = shape.info->format;
  const auto round_group = format == Format::Q4_0   ? round_to_few_bits<4>
                           : format == Format::Q5_0 ? round_to_few_bits<5>
                           : format == Format::Q8_0 ? round_to_8_bits
                                                    : nullptr;
  if (!round_group) throw std::invalid_argument("can quantise to Q4_0, Q5_0 and Q8_0 only");
  pool.run(shape.outputs, [&](int row, int) {
    for (int g = 0; g < shape.inputs / kGroup; ++g) {
      round_group(values + size_t(row) * shape.inputs + g * kGroup,
                  rows + row * shape.file_row_bytes() + g * shape.info->file_bytes);
    }
  });
}

}  // namespace tokenleap
