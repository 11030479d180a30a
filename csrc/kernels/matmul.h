// One tile of weights times a few rows. Included through table.h.
//
// Each output is summed along its inputs in order, by the same operations whatever the row count. Weights are read
// once, in one stream, and all rows use a group before the next is touched, so arithmetic hides behind the read.

constexpr size_t kPrefetchBytes = 3072;

template <class Block>
void quantize_row(const float* x, int inputs, Activation* out, int stride) {
  using G = Group<Block>;
  for (int i = 0; i < inputs; i += kGroup, out += stride) {
    const Floats a = load(x + i), b = load(x + i + kTile), zero = splat(0.f);
    const float peak = max_lanes(max(max(a, zero - a), max(b, zero - b)));
    const Floats inverse = splat(peak > 1e-30f ? 127.f / peak : 0.f);
    const Floats low = round_nearest(a * inverse), high = round_nearest(b * inverse);
    store(out->codes, low);
    store(out->codes + kTile, high);
    out->scale = peak * (1.f / 127.f);
    if constexpr (G::kHasBase) out->total = out->scale * sum_lanes(low + high);
    unrolled<G::kParts>([&](auto part) {
      const Floats covered = G::kSteps == 8 ? low + high : part == 0 ? low : high;
      out->start[part] = G::offset(part) ? dots_start(covered, G::offset(part)) : 0;
    });
  }
}

// sums[r] += one group's products, for R rows. `codes(part, step)` and `scale(part)` supply the weights.
template <class G, int R, class CodesAt, class ScaleAt>
ALWAYS_INLINE void add_group(const CodesAt& codes, const ScaleAt& scale, const Floats& base, const Activation* rows,
                             Floats* sums) {
  unrolled<G::kParts>([&](auto part) LAMBDA_INLINE {
    Dots dots[R];
    unrolled<R>([&](auto r) LAMBDA_INLINE { dots[r] = dots_from(&rows[r].start[part]); });
    unrolled<G::kSteps>([&](auto s) LAMBDA_INLINE {
      const int step = G::first_step(part) + s;
      const Bytes weights = codes(part, step);
      unrolled<R>([&](auto r) LAMBDA_INLINE { dots[r] = dot_add(dots[r], weights, rows[r].codes + 4 * step); });
    });
    const Floats weight_scale = scale(part);
    unrolled<R>([&](auto r) LAMBDA_INLINE {
      Floats sum = multiply_add(to_floats(dots[r]), weight_scale * splat(rows[r].scale), sums[r]);
      if (G::kHasBase && part == 0) sum = multiply_add(base, splat(rows[r].total), sum);
      sums[r] = sum;
    });
  });
}

template <class Block>
ALWAYS_INLINE Group<Block> next_group(const Product& p, int g, Floats& base) {
  constexpr int kBytes = sizeof(Block) / (Block::kInputs / kGroup);
  prefetch<kBytes>(p.tile, size_t(g) * kBytes + kPrefetchBytes);
  const Group<Block> group = group_at<Block>(p.tile, g);
  if constexpr (Group<Block>::kHasBase) base = group.base();
  return group;
}

// Rows that fit the registers: weights are unpacked as they are used.
template <class Block, int R>
NEVER_INLINE void multiply_few(const Product& p) {
  using G = Group<Block>;
  Floats sums[R], base = splat(0.f);
  unrolled<R>([&](auto r) { sums[r] = splat(0.f); });
  const Activation* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += R) {
    const G group = next_group<Block>(p, g, base);
    add_group<G, R>([&](int part, int step) LAMBDA_INLINE { return G::codes(group.packed(), part, step); },
                    [&](int part) LAMBDA_INLINE { return group.scale(part); }, base, rows, sums);
  }
  unrolled<R>([&](auto r) { store(p.out + r * p.out_stride, sums[r]); });
}

// More rows: a group is unpacked once into L1, then serves kRowsAtOnce rows at a time and the `Last` that remain.
template <class Block, int Last>
NEVER_INLINE void multiply_many(const Product& p) {
  using G = Group<Block>;
  Floats sums[kPanel], scales[G::kParts], base = splat(0.f);
  Bytes unpacked[G::kParts][8];
  const int count = p.rows;
  for (int r = 0; r < count; ++r) sums[r] = splat(0.f);
  const auto codes = [&](int part, int step) LAMBDA_INLINE { return unpacked[part][step]; };
  const auto scale = [&](int part) LAMBDA_INLINE { return scales[part]; };
  const Activation* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += count) {
    const G group = next_group<Block>(p, g, base);
    add_group<G, Last>([&](int part, int step)
                           LAMBDA_INLINE { return unpacked[part][step] = G::codes(group.packed(), part, step); },
                       [&](int part) LAMBDA_INLINE { return scales[part] = group.scale(part); }, base, rows, sums);
    for (int r = Last; r < count; r += kRowsAtOnce) {
      asm volatile("" : : "r"(unpacked), "r"(scales) : "memory");  // else they are hoisted, and spill a second time
      add_group<G, kRowsAtOnce>(codes, scale, base, rows + r, sums + r);
    }
  }
  for (int r = 0; r < count; ++r) store(p.out + r * p.out_stride, sums[r]);
}

template <class Block>
void multiply_quantized(const Product& p) {
  if (p.rows <= kFewRows) return with_constant<kFewRows>(p.rows, [&](auto rows) { multiply_few<Block, rows>(p); });
  with_constant<kRowsAtOnce>((p.rows - 1) % kRowsAtOnce + 1, [&](auto last) { multiply_many<Block, last>(p); });
}

template <class Block>
void multiply_floats(const Product& p) {
  const Block* blocks = static_cast<const Block*>(p.tile);
  for (int first = 0; first < p.rows; first += kRowsAtOnce) {
    with_constant<kRowsAtOnce>(smaller(kRowsAtOnce, p.rows - first), [&](auto count) {
      constexpr int R = count;
      const float* x = p.x + first * p.x_stride;
      Floats sums[R];
      unrolled<R>([&](auto r) { sums[r] = splat(0.f); });
      for (int i = 0; i < p.inputs; ++i) {
        prefetch<1>(blocks + i, kPrefetchBytes);
        const Floats weights = load(blocks[i].values);
        unrolled<R>([&](auto r)
                        LAMBDA_INLINE { sums[r] = multiply_add(weights, splat(x[r * p.x_stride + i]), sums[r]); });
      }
      unrolled<R>([&](auto r) { store(p.out + (first + r) * p.out_stride, sums[r]); });
    });
  }
}
