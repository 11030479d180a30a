// Half-precision conversion without hardware support.
#pragma once

#include <cmath>
#include <cstring>

#include "layouts.h"

namespace tokenleap {

template <class To, class From>
static inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float half_to_float(Half half) {
  // Moved into a float's fields, the number is right but for the exponent's bias, subnormals included.
  const uint32_t moved = uint32_t(half & 0x7fff) << 13;
  const uint32_t magnitude =
      moved >= 0x0f800000 ? moved | 0x7f800000 : bits_as<uint32_t>(bits_as<float>(moved) * 0x1p112f);
  return bits_as<float>(magnitude | uint32_t(half & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
static inline Half float_to_half(float value) {
  const Half sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = std::fabs(value);
  if (magnitude != magnitude) return sign | 0x7e00;
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | Half(std::lrint(magnitude * 0x1p24f));
  const uint32_t bits = bits_as<uint32_t>(magnitude) - (112u << 23);
  return sign | Half((bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

}  // namespace tokenleap
