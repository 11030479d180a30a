// One tile of weights times a few rows. Included through table.h.
//
// Each output is summed along its inputs in order, by the same operations whatever the row count. Weights are read
// once, in one stream, and all rows use a group before the next is touched, so arithmetic hides behind the read.

template <class Block>
void quantize_row(const float* x, int inputs, Activation* out, int stride) {
  using G = Group<Block>;
  for (int i = 0; i < inputs; i += kGroup, out += stride) {
    const Floats a = load(x + i), b = load(x + i + kTile);
    const float peak = max_lanes(max(magnitude(a), magnitude(b)));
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
  Floats products[R];
  unrolled<G::kParts>([&](auto part) LAMBDA_INLINE {
    Dots dots[R];
    UNROLL for (int r = 0; r < R; ++r) dots[r] = dots_from(&rows[r].start[part]);
    UNROLL for (int s = 0; s < G::kSteps; ++s) {
      const int step = G::first_step(part) + s;
      const Bytes weights = codes(part, step);
      UNROLL for (int r = 0; r < R; ++r) dots[r] = dot_add(dots[r], weights, rows[r].codes + 4 * step);
    }
    const Floats weight_scale = scale(part);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]);
      products[r] = part == 0 ? dot * weight_scale : multiply_add(dot, weight_scale, products[r]);
      if constexpr (part + 1 == G::kParts) {
        const Floats sum = multiply_add(products[r], splat(rows[r].scale), sums[r]);
        sums[r] = G::kHasBase ? multiply_add(base, splat(rows[r].total), sum) : sum;
      }
    }
  });
}

template <class Block, int Rows>
ALWAYS_INLINE Group<Block> next_group(const Product& p, int g, Floats& base) {
  constexpr int kBytes = sizeof(Block) / (Block::kInputs / kGroup);
  // With this little arithmetic a byte, loads run far ahead unaided, and prefetches get in their way: 25 GB/s
  // against 19.
  constexpr bool kLight = kFetchFar > 0 && kBytes > 512 && Rows <= 2;
  if constexpr (!kLight) fetch_ahead<kBytes>(p.tile, size_t(g) * kBytes);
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
    const G group = next_group<Block, R>(p, g, base);
    add_group<G, R>([&](int part, int step) LAMBDA_INLINE { return G::codes(group.packed(), part, step); },
                    [&](int part) LAMBDA_INLINE { return group.scale(part); }, base, rows, sums);
  }
  unrolled<R>([&](auto r) { store(p.out + r * p.out_stride, sums[r]); });
}

// More rows: a group is unpacked once, for the `First` rows, and then serves the others kRowsAtOnce at a time.
template <class Block, int First>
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
    const G group = next_group<Block, kPanel>(p, g, base);
    add_group<G, First>([&](int part, int step)
                            LAMBDA_INLINE { return unpacked[part][step] = G::codes(group.packed(), part, step); },
                        [&](int part) LAMBDA_INLINE { return scales[part] = group.scale(part); }, base, rows, sums);
    for (int r = First; r < count; r += kRowsAtOnce) {
      // Where they do not fit the registers, they must not be hoisted, and spill a second time.
      if constexpr (kSums < 16) asm volatile("" : : "r"(unpacked), "r"(scales) : "memory");
      add_group<G, kRowsAtOnce>(codes, scale, base, rows + r, sums + r);
    }
  }
  for (int r = 0; r < count; ++r) store(p.out + r * p.out_stride, sums[r]);
}

template <class Block>
void multiply_quantized(const Product& p) {
  if (p.rows <= kFewRows) return with_constant<kFewRows>(p.rows, [&](auto rows) { multiply_few<Block, rows>(p); });
  with_constant<kRowsAtOnce>((p.rows - kFewRows - 1) % kRowsAtOnce + 1,
                             [&](auto more) { multiply_many<Block, kFewRows - kRowsAtOnce + more>(p); });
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
        fetch_ahead<1>(blocks + i);
        const Floats weights = load(blocks[i].values);
        unrolled<R>([&](auto r)
                        LAMBDA_INLINE { sums[r] = multiply_add(weights, splat(x[r * p.x_stride + i]), sums[r]); });
      }
      unrolled<R>([&](auto r) { store(p.out + (first + r) * p.out_stride, sums[r]); });
    });
  }
}
