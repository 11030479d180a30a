// Tiles of weights times a few rows. Included through table.h.
//
// Each output is summed along its inputs in order, by the same operations whatever the row count. Weights are read
// once, in order, and all rows use a group before the next is touched, so arithmetic hides behind the read.

ALWAYS_INLINE Floats codes_of(Floats x, float peak) {
  return round_nearest(x * splat(peak > 1e-30f ? 127.f / peak : 0.f));
}

// The values that become 127 in each half of a group.
template <class G, class Values>
ALWAYS_INLINE void find_peaks(Values a, Values b, float* peaks) {
  if constexpr (G::kOwnScales) {
    peaks[0] = byte_peak(a), peaks[1] = byte_peak(b);
  } else {
    peaks[0] = peaks[1] = max_lanes(max(magnitude(a), magnitude(b)));
  }
}

template <class Block>
void quantize_row(const float* x, int inputs, Activation* out, int stride) {
  using G = Group<Block>;
  for (int i = 0; i < inputs; i += kGroup, out += stride) {
    const Floats a = load(x + i), b = load(x + i + kTile);
    float peaks[2];
    find_peaks<G>(a, b, peaks);
    const Floats low = codes_of(a, peaks[0]), high = codes_of(b, peaks[1]);
    store(out->codes, low);
    store(out->codes + kTile, high);
    out->scale = peaks[0] * (1.f / 127.f);
    if constexpr (G::kOwnScales) out->second_scale = peaks[1] * (1.f / 127.f);
    if constexpr (G::kHasBase) out->total = out->scale * sum_lanes(low + high);
    if constexpr (G::kLateOffset != 0) out->total = out->scale * (sum_lanes(low + high) * -G::kLateOffset);
    for (int part = 0; G::kOffset && part < G::kParts; ++part) {
      out->start[part] = dots_start(G::kParts == 1 ? low + high : part == 0 ? low : high, G::kOffset);
    }
  }
}

// sums[r] += one group's products, for R rows. `codes(step)` and `scale(part)` supply the weights.
template <class G, int R, class CodesAt, class ScaleAt>
ALWAYS_INLINE void add_group(const CodesAt& codes, const ScaleAt& scale, const Floats& base, const Activation* rows,
                             Floats* sums) {
  static constexpr int32_t kZero = 0;
  Floats products[R];
  unrolled<G::kParts>([&](auto part) LAMBDA_INLINE {
    Dots dots[R];
    UNROLL for (int r = 0; r < R; ++r) dots[r] = dots_from(G::kOffset ? &rows[r].start[part] : &kZero);
    UNROLL for (int s = 0; s < G::kSteps; ++s) {
      const int step = G::kSteps * part + s;
      const Bytes weights = codes(step);
      UNROLL for (int r = 0; r < R; ++r) dots[r] = dot_add(dots[r], weights, rows[r].codes + 4 * step);
    }
    // Of the weights' scale and the activations', the one that the parts do not share must come first.
    constexpr bool kLast = part + 1 == G::kParts, kWeightsFirst = G::kParts > 1 && !G::kOwnScales;
    const Floats weight_scale = kLast || kWeightsFirst ? scale(part) : splat(0.f);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]);
      const Floats first = kWeightsFirst ? weight_scale : splat(part ? rows[r].second_scale : rows[r].scale);
      if constexpr (G::kLateOffset != 0) products[r] = splat(rows[r].total);
      products[r] = part == 0 && !G::kLateOffset ? dot * first : multiply_add(dot, first, products[r]);
      if constexpr (kLast) {
        const Floats sum = multiply_add(products[r], kWeightsFirst ? splat(rows[r].scale) : weight_scale, sums[r]);
        sums[r] = G::kHasBase ? multiply_add(base, splat(rows[r].total), sum) : sum;
      }
    }
  });
}

template <class Block>
constexpr int kGroupBytes = sizeof(Block) / (Block::kInputs / kGroup);

// The most rows whose arithmetic leaves a core waiting for one stream of weights.
template <class Block>
constexpr int kStreamRows = kFetchStreams == 0         ? 0
                            : kGroupBytes<Block> > 512 ? 3
                                                       : 2;

template <class Block, int Rows>
ALWAYS_INLINE Group<Block> next_group(const void* tile, int g, Floats& base) {
  constexpr int kBytes = kGroupBytes<Block>;
  // With this little arithmetic a byte, loads run far ahead unaided, and prefetches get in their way.
  constexpr bool kLight = kBytes > 512 && Rows <= (kFetchFar > 0 ? 2 : kFetchStreams > 0 ? 1 : 0);
  if constexpr (!kLight && Rows <= kStreamRows<Block>) {
    prefetch<kBytes>(tile, size_t(g) * kBytes + kFetchStreams);
  } else if constexpr (!kLight) {
    fetch_ahead<kBytes>(tile, size_t(g) * kBytes);
  }
  const Group<Block> group = group_at<Block>(tile, g);
  if constexpr (Group<Block>::kHasBase) base = group.base();
  return group;
}

// Rows that fit the registers: weights are unpacked as they are used.
template <class Block, int R>
NEVER_INLINE void multiply_few(const Product& p) {
  using G = Group<Block>;
  constexpr int kMost = R <= kStreamRows<Block> ? kStreams : 1;
  const int streams = kMost > 1 ? p.streams : 1;
  Floats sums[kMost * R], base = splat(0.f);
  unrolled<kMost * R>([&](auto i) { sums[i] = splat(0.f); });
  const Activation* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += R) {
    NEVER_UNROLL for (int t = 0; t < streams; ++t) {
      if constexpr (kMost > 1) asm volatile("" : : : "memory");  // or the activations would be hoisted, and spill
      const G group = next_group<Block, R>(p.tiles[t], g, base);
      add_group<G, R>([&](int step) LAMBDA_INLINE { return G::codes(group.packed(), step); },
                      [&](int part) LAMBDA_INLINE { return group.scale(part); }, base, rows, sums + t * R);
    }
  }
  for (int t = 0; t < streams; ++t) unrolled<R>([&](auto r) { store(p.outs[t] + r * p.out_stride, sums[t * R + r]); });
}

// More rows: a group is unpacked once, for the `First` rows, and then serves the others kRowsAtOnce at a time.
template <class Block, int First>
NEVER_INLINE void multiply_many(const Product& p) {
  using G = Group<Block>;
  Floats sums[kPanel], scales[G::kParts], base = splat(0.f);
  Bytes unpacked[8];
  const int count = p.rows;
  for (int r = 0; r < count; ++r) sums[r] = splat(0.f);
  const auto codes = [&](int step) LAMBDA_INLINE { return unpacked[step]; };
  const auto scale = [&](int part) LAMBDA_INLINE { return scales[part]; };
  const Activation* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += count) {
    const G group = next_group<Block, kPanel>(p.tiles[0], g, base);
    add_group<G, First>([&](int step) LAMBDA_INLINE { return unpacked[step] = G::codes(group.packed(), step); },
                        [&](int part) LAMBDA_INLINE { return scales[part] = group.scale(part); }, base, rows, sums);
    for (int r = First; r < count; r += kRowsAtOnce) {
      // Where they do not fit the registers, they must not be hoisted, and spill a second time.
      if constexpr (kSums < 16) asm volatile("" : : "r"(unpacked), "r"(scales) : "memory");
      add_group<G, kRowsAtOnce>(codes, scale, base, rows + r, sums + r);
    }
  }
  for (int r = 0; r < count; ++r) store(p.outs[0] + r * p.out_stride, sums[r]);
}

template <class Block>
void multiply_quantized(const Product& p) {
  if (p.rows <= kFewRows) return with_constant<kFewRows>(p.rows, [&](auto rows) { multiply_few<Block, rows>(p); });
  with_constant<kRowsAtOnce>((p.rows - kFewRows - 1) % kRowsAtOnce + 1,
                             [&](auto more) { multiply_many<Block, kFewRows - kRowsAtOnce + more>(p); });
}

template <class Block>
void multiply_floats(const Product& p) {
  const Block* blocks = static_cast<const Block*>(p.tiles[0]);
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
      unrolled<R>([&](auto r) { store(p.outs[0] + (first + r) * p.out_stride, sums[r]); });
    });
  }
}
