// Tiles of weights times a few rows. Included through table.h.
//
// Each output is summed along its inputs in order, by the same operations whatever the row count. Weights are read
// once, in order, and all rows use a group before the next is loaded, so the arithmetic overlaps the memory traffic.

// round(x * 127 / peak)
ALWAYS_INLINE Floats quantize_lanes(Floats x, float peak) {
  return round_nearest(x * splat(peak > 1e-30f ? 127.f / peak : 0.f));
}

// The magnitudes that become 127 in each half of a group. `Values` is Floats; as a template parameter, it lets the sets
// without `overflow_safe_peak` compile.
template <class G, class Values>
ALWAYS_INLINE void find_peaks(Values a, Values b, float* peaks) {
  if constexpr (G::kScaling == Scaling::kTwoActivationScales) {
    peaks[0] = overflow_safe_peak(a), peaks[1] = overflow_safe_peak(b);
  } else {
    peaks[0] = peaks[1] = max_lanes(max(magnitude(a), magnitude(b)));
  }
}

// Quantises a row of activations to 8 bits, and computes the terms of `add_group` that depend on the row alone.
template <class Block>
void quantize_row(const float* x, int inputs, QuantizedGroup* out, int stride) {
  using G = Group<Block>;
  for (int i = 0; i < inputs; i += kGroup, out += stride) {
    const Floats a = load(x + i), b = load(x + i + kTile);
    float peaks[2];
    find_peaks<G>(a, b, peaks);
    const Floats low = quantize_lanes(a, peaks[0]), high = quantize_lanes(b, peaks[1]);
    store(out->codes, low);
    store(out->codes + kTile, high);
    out->scale = peaks[0] * (1.f / 127.f);
    if constexpr (G::kScaling == Scaling::kTwoActivationScales) {
      out->second_scale = peaks[1] * (1.f / 127.f);
    } else if constexpr (G::kScaling == Scaling::kWithBase) {
      out->total = out->scale * sum_lanes(low + high);
    } else if constexpr (G::kScaling == Scaling::kFloatOffset) {
      out->offset_term = out->scale * (sum_lanes(low + high) * -kNibbleOffset);
    }
    for (int part = 0; G::kOffset && part < G::kParts; ++part) {
      out->start[part] = dots_start(G::kParts == 1 ? low + high : part == 0 ? low : high, G::kOffset);
    }
  }
}

// dots[r] = the sum over one part's inputs i of (weight code i - G::kOffset) * (row r's code i), for 16 outputs.
// To subtract the offset, the sum starts from -G::kOffset * (the sum of the row's codes).
template <class G, int R, int Part, class CodesAt>
ALWAYS_INLINE void dot_part(const CodesAt& codes, const QuantizedGroup* rows, Dots (&dots)[R]) {
  static constexpr int32_t kZero = 0;
  UNROLL for (int r = 0; r < R; ++r) dots[r] = dots_from(G::kOffset ? &rows[r].start[Part] : &kZero);
  UNROLL for (int s = 0; s < G::kSteps; ++s) {
    const int step = G::kSteps * Part + s;
    const Bytes weights = codes(step);
    UNROLL for (int r = 0; r < R; ++r) dots[r] = dot_add(dots[r], weights, rows[r].codes + 4 * step);
  }
}

// sums[r] += (one group of weights) . (row r's activations), for R rows. `codes(step)`, `scale(part)` and `base` supply
// the weights. With  weight = w * (code - offset) + base  and  activation = a * code,  that product is
//
//   the sum over parts p of  w[p] * a[p] * dot[p],  plus  base * (the sum of the activations)
//
// where dot[p] comes from `dot_part`. Each branch is this formula for one kind of format, without the terms that are
// zero, and with the scale that the parts share factored out. The order of its operations decides the result's bits.
template <class G, int R, class CodesAt, class ScaleAt>
ALWAYS_INLINE void add_group(const CodesAt& codes, const ScaleAt& scale, const Floats& base, const QuantizedGroup* rows,
                             Floats* sums) {
  Dots dots[R];
  dot_part<G, R, 0>(codes, rows, dots);

  if constexpr (G::kScaling == Scaling::kPlain) {
    // dot * a * w
    const Floats w = scale(0);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]), a = splat(rows[r].scale);
      sums[r] = multiply_add(dot * a, w, sums[r]);
    }

  } else if constexpr (G::kScaling == Scaling::kFloatOffset) {
    // (dot * a - 8 * the sum of the activations) * w, since Q4_0's dot leaves the offset in
    const Floats w = scale(0);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]), a = splat(rows[r].scale);
      sums[r] = multiply_add(multiply_add(dot, a, splat(rows[r].offset_term)), w, sums[r]);
    }

  } else if constexpr (G::kScaling == Scaling::kWithBase) {
    // dot * a * w + base * the sum of the activations
    const Floats w = scale(0);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]), a = splat(rows[r].scale);
      const Floats sum = multiply_add(dot * a, w, sums[r]);
      sums[r] = multiply_add(base, splat(rows[r].total), sum);
    }

  } else if constexpr (G::kScaling == Scaling::kTwoActivationScales) {
    // (dot[0] * a[0] + dot[1] * a[1]) * w
    Floats scaled[R];
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]), a = splat(rows[r].scale);
      scaled[r] = dot * a;
    }
    dot_part<G, R, 1>(codes, rows, dots);
    const Floats w = scale(1);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]), a = splat(rows[r].second_scale);
      scaled[r] = multiply_add(dot, a, scaled[r]);
      sums[r] = multiply_add(scaled[r], w, sums[r]);
    }

  } else {
    // (dot[0] * w[0] + dot[1] * w[1]) * a
    static_assert(G::kScaling == Scaling::kTwoWeightScales);
    Floats scaled[R];
    const Floats w0 = scale(0);
    UNROLL for (int r = 0; r < R; ++r) scaled[r] = to_floats(dots[r]) * w0;
    dot_part<G, R, 1>(codes, rows, dots);
    const Floats w1 = scale(1);
    UNROLL for (int r = 0; r < R; ++r) {
      scaled[r] = multiply_add(to_floats(dots[r]), w1, scaled[r]);
      sums[r] = multiply_add(scaled[r], splat(rows[r].scale), sums[r]);
    }
  }
}

template <class Block>
constexpr int kGroupBytes = sizeof(Block) / (Block::kInputs / kGroup);

// Up to this many rows, a core waits for memory when it reads one tile at a time, so it reads several (see kStreams).
template <class Block>
constexpr int kStreamRows = kPrefetchPerStream == 0    ? 0
                            : kGroupBytes<Block> > 512 ? 3
                                                       : 2;

// Returns group `g` of a tile, prefetches a later one, and sets `base` if the format has one.
template <class Block, int Rows>
ALWAYS_INLINE Group<Block> next_group(const void* tile, int g, Floats& base) {
  constexpr int kBytes = kGroupBytes<Block>;
  // With so little arithmetic per byte, the core's own loads run far enough ahead, and prefetches only slow them.
  constexpr bool kNoPrefetch = kBytes > 512 && Rows <= (kPrefetchL2 > 0 ? 2 : kPrefetchPerStream > 0 ? 1 : 0);
  if constexpr (!kNoPrefetch && Rows <= kStreamRows<Block>) {
    prefetch<kBytes>(tile, size_t(g) * kBytes + kPrefetchPerStream);
  } else if constexpr (!kNoPrefetch) {
    prefetch_weights<kBytes>(tile, size_t(g) * kBytes);
  }
  const Group<Block> group = group_at<Block>(tile, g);
  if constexpr (Group<Block>::kScaling == Scaling::kWithBase) base = group.base();
  return group;
}

// For R rows, whose sums fit in registers. Weights are unpacked as they are used.
template <class Block, int R>
NEVER_INLINE void multiply_few(const TileProduct& p) {
  using G = Group<Block>;
  constexpr int kMaxStreams = R <= kStreamRows<Block> ? kStreams : 1;
  const int streams = kMaxStreams > 1 ? p.streams : 1;
  Floats sums[kMaxStreams * R], base = splat(0.f);
  unrolled<kMaxStreams * R>([&](auto i) { sums[i] = splat(0.f); });
  const QuantizedGroup* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += R) {
    NEVER_UNROLL for (int t = 0; t < streams; ++t) {
      if constexpr (kMaxStreams > 1)
        asm volatile("" : : : "memory");  // stops GCC from hoisting and spilling activations
      const G group = next_group<Block, R>(p.tiles[t], g, base);
      add_group<G, R>([&](int step) LAMBDA_INLINE { return G::codes(group.packed(), step); },
                      [&](int part) LAMBDA_INLINE { return group.scale(part); }, base, rows, sums + t * R);
    }
  }
  for (int t = 0; t < streams; ++t) unrolled<R>([&](auto r) { store(p.outs[t] + r * p.out_stride, sums[t * R + r]); });
}

// For more rows. A group is unpacked once, for the `First` rows, and then serves the others kRowsAtOnce at a time.
template <class Block, int First>
NEVER_INLINE void multiply_many(const TileProduct& p) {
  using G = Group<Block>;
  Floats sums[kMaxPanelRows], scales[G::kParts], base = splat(0.f);
  Bytes unpacked[8];
  const int count = p.rows;
  for (int r = 0; r < count; ++r) sums[r] = splat(0.f);
  const auto codes = [&](int step) LAMBDA_INLINE { return unpacked[step]; };
  const auto scale = [&](int part) LAMBDA_INLINE { return scales[part]; };
  const QuantizedGroup* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += count) {
    const G group = next_group<Block, kMaxPanelRows>(p.tiles[0], g, base);
    add_group<G, First>([&](int step) LAMBDA_INLINE { return unpacked[step] = G::codes(group.packed(), step); },
                        [&](int part) LAMBDA_INLINE { return scales[part] = group.scale(part); }, base, rows, sums);
    for (int r = First; r < count; r += kRowsAtOnce) {
      // Where the unpacked weights do not fit in registers, stop GCC from hoisting them, which would spill them again.
      if constexpr (kMaxAccumulators < 16) asm volatile("" : : "r"(unpacked), "r"(scales) : "memory");
      add_group<G, kRowsAtOnce>(codes, scale, base, rows + r, sums + r);
    }
  }
  for (int r = 0; r < count; ++r) store(p.outs[0] + r * p.out_stride, sums[r]);
}

template <class Block>
void multiply_quantized(const TileProduct& p) {
  if (p.rows <= kMaxRegisterRows)
    return with_constant<kMaxRegisterRows>(p.rows, [&](auto rows) { multiply_few<Block, rows>(p); });
  with_constant<kRowsAtOnce>((p.rows - kMaxRegisterRows - 1) % kRowsAtOnce + 1,
                             [&](auto more) { multiply_many<Block, kMaxRegisterRows - kRowsAtOnce + more>(p); });
}

template <class Block>
void multiply_floats(const TileProduct& p) {
  const Block* blocks = static_cast<const Block*>(p.tiles[0]);
  for (int first = 0; first < p.rows; first += kRowsAtOnce) {
    with_constant<kRowsAtOnce>(smaller(kRowsAtOnce, p.rows - first), [&](auto count) {
      constexpr int R = count;
      const float* x = p.x + first * p.x_stride;
      Floats sums[R];
      unrolled<R>([&](auto r) { sums[r] = splat(0.f); });
      for (int i = 0; i < p.inputs; ++i) {
        prefetch_weights<1>(blocks + i);
        const Floats weights = load(blocks[i].values);
        unrolled<R>([&](auto r)
                        LAMBDA_INLINE { sums[r] = multiply_add(weights, splat(x[r * p.x_stride + i]), sums[r]); });
      }
      unrolled<R>([&](auto r) { store(p.outs[0] + (first + r) * p.out_stride, sums[r]); });
    });
  }
}
