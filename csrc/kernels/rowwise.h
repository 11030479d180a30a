// Kernels that work along a single row. Included through table.h.

void rms_norm(const float* x, const float* weight, float epsilon, int n, float* out) {
  Floats squares = splat(0.f);
  for (int i = 0; i < n; i += kTile) {
    const Floats v = load_some(x + i, n - i);
    squares = multiply_add(v, v, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_lanes(squares) / float(n) + epsilon);
  for (int i = 0; i < n; ++i) out[i] = x[i] * scale * weight[i];
}

// Dimension i pairs with i + pairs; dimensions past 2 * pairs pass through.
void rotate(const float* __restrict x, const float* __restrict cos_sin, int pairs, int head_dim, int heads,
            float* __restrict out) {
  const float *cosine = cos_sin, *sine = cos_sin + pairs;
  for (int h = 0; h < heads; ++h, x += head_dim, out += head_dim) {
    for (int i = 0; i < pairs; ++i) out[i] = x[i] * cosine[i] - x[pairs + i] * sine[i];
    for (int i = 0; i < pairs; ++i) out[pairs + i] = x[pairs + i] * cosine[i] + x[i] * sine[i];
    for (int i = 2 * pairs; i < head_dim; ++i) out[i] = x[i];
  }
}

void add(const float* a, const float* b, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = a[i] + b[i];
}

void silu_gate(const float* gate, const float* up, int n, float* out) {
  for (int i = 0; i < n; i += kTile) {
    const Floats g = load_some(gate + i, n - i);
    store_some(out + i, g / (splat(1.f) + exponential(splat(0.f) - g)) * load_some(up + i, n - i), n - i);
  }
}

float exp_sum(const float* x, int n, float shift, float scale) {
  Floats total = splat(0.f);
  for (int i = 0; i < n; i += kTile) {
    total = total + exponential((load_some(x + i, n - i, -__builtin_inff()) - splat(shift)) * splat(scale));
  }
  return sum_lanes(total);
}

float stream(const float* x, size_t n) {
  Floats peak = splat(0.f);
  for (size_t i = 0; i + kTile <= n; i += kTile) {
    prefetch<1>(x + i, kPrefetchBytes);
    peak = max(peak, load(x + i));
  }
  return max_lanes(peak);
}
