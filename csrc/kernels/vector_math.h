// Helpers over the instruction set's 16-lane `Floats`. Included through table.h.

constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Calls body(Index<i>) for i in [0, N), so that i is a constant in the body.
template <int I>
struct Index {
  constexpr operator int() const { return I; }
};
template <class Body, int... I>
ALWAYS_INLINE void call_each(const Body& body, std::integer_sequence<int, I...>) {
  (body(Index<I>{}), ...);
}
template <int N, class Body>
ALWAYS_INLINE void unrolled(const Body& body) {
  call_each(body, std::make_integer_sequence<int, N>{});
}

// Calls body(Index<n>) for a run-time n in [1, Max].
template <int Max, class Body>
ALWAYS_INLINE void with_constant(int n, const Body& body) {
  if (n == Max) {
    body(Index<Max>{});
  } else if constexpr (Max > 1) {
    with_constant<Max - 1>(n, body);
  }
}

// The first n lanes from memory (all, if n >= 16), and `rest` in the others.
inline Floats load_partial(const float* x, int n, float rest = 0.f) {
  if (n >= kTile) return load(x);
  float lanes[kTile];
  for (int i = 0; i < kTile; ++i) lanes[i] = i < n ? x[i] : rest;
  return load(lanes);
}

inline void store_partial(float* out, Floats x, int n) {
  if (n >= kTile) return store(out, x);
  float lanes[kTile];
  store(lanes, x);
  for (int i = 0; i < n; ++i) out[i] = lanes[i];
}

ALWAYS_INLINE Floats magnitude(Floats x) { return max(x, splat(0.f) - x); }

// The relative error is under 3e-7. The result is exactly zero below -87.7, which masked attention scores rely on.
ALWAYS_INLINE Floats exponential(Floats x) {
  x = min(splat(88.f), max(splat(-88.f), x));
  const Floats n = round_nearest(x * splat(1.44269504f));
  // ln 2 is in two pieces, of which the first is short enough for its product with n to be exact.
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = splat(1.f / 720);
  series = multiply_add(series, r, splat(1.f / 120));
  series = multiply_add(series, r, splat(1.f / 24));
  series = multiply_add(series, r, splat(1.f / 6));
  series = multiply_add(series, r, splat(0.5f));
  series = multiply_add(series, r, splat(1.f));
  series = multiply_add(series, r, splat(1.f));
  return series * power_of_two(n);
}

// factor * sigmoid(x)
ALWAYS_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  return factor / (splat(1.f) + exponential(splat(0.f) - x));
}

// The absolute error is under 3e-7.
ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) { return times_sigmoid(splat(2.f), x + x) - splat(1.f); }

// x * P(x), where P is the normal distribution function. That equals max(x, 0) - a * P(-a) with a = |x|, and the
// polynomial is a fit to log P(-a) on [0, 6]. The absolute error of a * P(-a) is under 2e-7.
ALWAYS_INLINE Floats exact_gelu(Floats x) {
  const Floats a = min(magnitude(x), splat(6.f));
  Floats series = splat(1.91736782e-5f);
  series = multiply_add(series, a, splat(-4.99393707e-4f));
  series = multiply_add(series, a, splat(5.48713166e-3f));
  series = multiply_add(series, a, splat(-3.68414407e-2f));
  series = multiply_add(series, a, splat(-0.318133723f));
  series = multiply_add(series, a, splat(-0.797907134f));
  series = multiply_add(series, a, splat(-0.693146733f));
  return max(splat(0.f), x) - a * exponential(series);
}

// Prefetches `Size` bytes that start `distance` past `here`, into L1 or L2. The address need not be valid.
template <int Size, int Level = 1>
ALWAYS_INLINE void prefetch(const void* here, size_t distance) {
  for (int i = 0; i < Size; i += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(here) + distance + i), 0, 4 - Level);
  }
}
