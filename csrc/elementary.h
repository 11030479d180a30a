// exp, log, sin and cos from the basic operations alone. Those round alike everywhere, and C libraries' functions do
// not. Each is within a few units in the last place of a double.
#pragma once

#include "half.h"

namespace tokenleap::elementary {

// The multiples of kLn2High that exp and log take are exact.
constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

inline double nearest_whole(double x) { return x + 0x1.8p52 - 0x1.8p52; }

template <int N>
struct Series {
  template <class Term>
  constexpr explicit Series(Term term) : terms() {
    for (int i = 0; i < N; ++i) terms[i] = term(i);
  }
  double operator()(double x) const {
    double even = 0, odd = 0;  // The sum runs in two chains, since each step waits for the last.
    for (int i = N - 2; i >= 0; i -= 2) even = even * (x * x) + terms[i], odd = odd * (x * x) + terms[i + 1];
    return even + odd * x;
  }
  double terms[N];
  static_assert(N % 2 == 0);
};

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

inline double exp(double x) {
  static constexpr Series<14> kSeries([](int i) { return 1 / factorial(i); });
  if (!(std::fabs(x) < 700)) return x < 0 ? 0 : x * INFINITY;
  const double n = nearest_whole(x * 0x1.71547652b82fep0);
  return kSeries(x - n * kLn2High - n * kLn2Low) * bits_as<double>(uint64_t(int64_t(n) + 1023) << 52);
}

// x must be a positive, normal number.
inline double log(double x) {
  static constexpr Series<12> kSeries([](int i) { return 2. / (2 * i + 1); });
  const int64_t n = int64_t(bits_as<uint64_t>(x) - bits_as<uint64_t>(0x1.6a09e667f3bcdp-1)) >> 52;
  const double near_one = bits_as<double>(bits_as<uint64_t>(x) - (uint64_t(n) << 52));
  const double s = (near_one - 1) / (near_one + 1);
  return s * kSeries(s * s) + double(n) * kLn2Low + double(n) * kLn2High;
}

inline double softplus(double x) { return x > 40 || x != x ? x : x < -18 ? exp(x) : log(1 + exp(x)); }

struct CosSin {
  double cos, sin;
};

// Angles may be up to 2^28. Pi / 2 is in three pieces, of which the first two have exact multiples.
inline CosSin cos_sin(double x) {
  static constexpr Series<10> kCos([](int i) { return (i % 2 ? -1 : 1) / factorial(2 * i); });
  static constexpr Series<10> kSin([](int i) { return (i % 2 ? -1 : 1) / factorial(2 * i + 1); });
  if (!(std::fabs(x) < 0x1p50)) return {NAN, NAN};
  const double n = nearest_whole(x * 0x1.45f306dc9c883p-1);
  const double r = x - n * 0x1.921fb5p0 - n * 0x1.110b46p-26 - n * 0x1.1a62633145c07p-54;
  const double c = kCos(r * r), s = r * kSin(r * r);
  const CosSin by_quadrant[] = {{c, s}, {-s, c}, {-c, -s}, {s, -c}};
  return by_quadrant[int64_t(n) & 3];
}

}  // namespace tokenleap::elementary
