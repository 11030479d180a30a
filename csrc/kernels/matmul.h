// Tiles of weights times a few rows. Included through table.h.
//
// Each output is summed along its inputs in order, by the same operations whatever the row count. Weights are read
// once, in order, and all rows use a group before the next is loaded, so the arithmetic overlaps the memory traffic.

// A set that multiplies two rows at once defines these two, and PAIRED_ROWS.
#ifdef PAIRED_ROWS
constexpr bool kPairedRows = true;
#else
constexpr bool kPairedRows = false;
inline void pair_steps(Bytes&, Bytes&) {}
template <class CodesAt>
void dot_two_rows(const CodesAt&, const QuantizedGroup*, int, int, Dots*);
#endif

// A set with the registers for two tiles' weights defines TileBytes, a `dot_add` for it, and TWO_TILES.
#ifdef TWO_TILES
constexpr bool kTwoTiles = true;
#else
constexpr bool kTwoTiles = false;
using TileBytes = Bytes;
#endif

// dots[r] = the sum over the steps [First, End) of (weight code - G::kOffset) * (row r's code), for 16 outputs.
// To subtract the offset, the sum starts from -G::kOffset * (the sum of the row's codes).
template <class G, int R, bool Paired, int Sum, int First, int End, class CodesAt>
ALWAYS_INLINE void dot_steps(const CodesAt& codes, const QuantizedGroup* rows, Dots (&dots)[R]) {
  static constexpr int32_t kZero = 0;
  UNROLL for (int r = 0; r < R; ++r) dots[r] = dots_from(G::kOffset ? &rows[r].start[Sum] : &kZero);
  if constexpr (Paired) {
    UNROLL for (int r = 0; r < R; r += 2) dot_two_rows(codes, rows + r, First, End - First, dots + r);
  } else {
    UNROLL for (int step = First; step < End; ++step) {
      const auto weights = codes(step);
      UNROLL for (int r = 0; r < R; ++r) dots[r] = dot_add(dots[r], weights, rows[r].codes, step);
    }
  }
}

// The same for one part, as 32-bit sums.
template <class G, int R, bool Paired, int Part, class CodesAt, class D>
ALWAYS_INLINE void dot_part(const CodesAt& codes, const QuantizedGroup* rows, D (&dots)[R]) {
  if constexpr (!kNarrowDots) {
    dot_steps<G, R, Paired, Part, Part * G::kSteps, (Part + 1) * G::kSteps>(codes, rows, dots);
  } else {
    unrolled<G::kRuns / G::kParts>([&](auto i) LAMBDA_INLINE {
      constexpr int kRun = Part + i;
      D run[R];
      dot_steps<G, R, false, kRun, G::first_step(kRun), G::first_step(kRun + 1)>(codes, rows, run);
      UNROLL for (int r = 0; r < R; ++r) dots[r] = i == 0 ? widened(run[r]) : dots[r] + widened(run[r]);
    });
  }
}

// sums[r] += (one group of weights) . (row r's activations), for R rows. `codes(step)`, `scale(part)` and `bases`
// supply the weights. With  weight = w * (code - offset) + base  and  activation = a * code,  that product is
//
//   the sum over parts p of  w[p] * a * dot[p]  +  base[p] * (the sum of the part's activations)
//
// where dot[p] comes from `dot_part`. Each branch is this formula for one kind of format, without the terms that are
// zero, and with the scale that the parts share factored out. The order of its operations decides the result's bits.
template <class G, int R, bool Paired = false, class CodesAt, class ScaleAt>
ALWAYS_INLINE void add_group(const CodesAt& codes, const ScaleAt& scale, const Floats* bases,
                             const QuantizedGroup* rows, Floats* sums) {
  Dots dots[R];
  dot_part<G, R, Paired, 0>(codes, rows, dots);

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
      sums[r] = multiply_add(multiply_add(dot, a, splat(rows[r].terms[2])), w, sums[r]);
    }

  } else if constexpr (G::kScaling == Scaling::kWithBase) {
    // dot * a * w + base * the sum of the activations
    const Floats w = scale(0);
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats dot = to_floats(dots[r]), a = splat(rows[r].scale);
      const Floats sum = multiply_add(dot * a, w, sums[r]);
      sums[r] = multiply_add(bases[0], splat(rows[r].terms[2]), sum);
    }

  } else {
    // (dot[0] * w[0] + dot[1] * w[1] + base[0] * the first codes' sum + base[1] * the last codes') * a
    Floats scaled[R];
    const Floats w0 = scale(0);
    UNROLL for (int r = 0; r < R; ++r) scaled[r] = to_floats(dots[r]) * w0;
    dot_part<G, R, Paired, 1>(codes, rows, dots);
    const Floats w1 = scale(1);
    UNROLL for (int r = 0; r < R; ++r) {
      scaled[r] = multiply_add(to_floats(dots[r]), w1, scaled[r]);
      if constexpr (kHasBase<G>) {
        scaled[r] = multiply_add(bases[0], splat(rows[r].terms[0]), scaled[r]);
        scaled[r] = multiply_add(bases[1], splat(rows[r].terms[1]), scaled[r]);
      }
      sums[r] = multiply_add(scaled[r], splat(rows[r].scale), sums[r]);
    }
  }
}

template <class Block>
constexpr int kGroupBytes = sizeof(Block) / (Block::kInputs / kGroup);

// Up to this many rows a core waits for memory, so it may gain from reading several tiles at once (see kStreams).
template <class Block>
constexpr int kStreamRows = kGroupBytes<Block> > 512 ? 3 : 2;
constexpr size_t kPrefetchPerStream = 1280;

// Returns group `g` of a tile, prefetches a later one, and sets `bases` if the format has them.
template <class Block, int Rows, bool Streams = false>
ALWAYS_INLINE Group<Block> next_group(const void* tile, int g, Floats* bases) {
  constexpr int kBytes = kGroupBytes<Block>;
  // With so little arithmetic per byte, the core's own loads run far enough ahead, and prefetches only slow them.
  constexpr bool kNoPrefetch = kBytes > 512 && Rows <= (kPrefetchL2 > 0 ? 2 : Streams ? 1 : 0);
  if constexpr (!kNoPrefetch && Streams) {
    prefetch<kBytes>(tile, size_t(g) * kBytes + kPrefetchPerStream);
  } else if constexpr (!kNoPrefetch) {
    prefetch_weights<kBytes>(tile, size_t(g) * kBytes);
  }
  const Group<Block> group = group_at<Block>(tile, g);
  if constexpr (kHasBase<Group<Block>>) {
    unrolled<Group<Block>::kParts>([&](auto part) LAMBDA_INLINE { bases[part] = group.base(part); });
  }
  return group;
}

// This version is for R rows whose sums fit in registers. Weights are unpacked as they are used.
template <class Block, int R, bool Streams>
NEVER_INLINE void multiply_few(const TileProduct& p) {
  using G = Group<Block>;
  constexpr int kMaxStreams = Streams ? kStreams : 1;
  const int streams = Streams ? p.streams : 1;
  Floats sums[kMaxStreams * R], bases[2] = {splat(0.f), splat(0.f)};
  unrolled<kMaxStreams * R>([&](auto i) { sums[i] = splat(0.f); });
  const QuantizedGroup* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += R) {
    NEVER_UNROLL for (int t = 0; t < streams; ++t) {
      // This barrier stops GCC from hoisting and spilling activations.
      if constexpr (Streams) asm volatile("" : : : "memory");
      const G group = next_group<Block, R, Streams>(p.tiles[t], g, bases);
      const auto& packed = group.packed();
      add_group<G, R>([&](int step) LAMBDA_INLINE { return G::codes(packed, step); },
                      [&](int part) LAMBDA_INLINE { return group.scale(part); }, bases, rows, sums + t * R);
    }
  }
  for (int t = 0; t < streams; ++t) unrolled<R>([&](auto r) { store(p.outs[t] + r * p.out_stride, sums[t * R + r]); });
}

// This version is for more rows. A group is unpacked once, for the `First` rows, and then serves the others kRowsAtOnce
// at a time.
template <class Block, int First>
NEVER_INLINE void multiply_many(const TileProduct& p) {
  using G = Group<Block>;
  Floats sums[kMaxPanelRows], scales[G::kParts], bases[2] = {splat(0.f), splat(0.f)};
  Bytes unpacked[8];
  const int count = p.rows;
  for (int r = 0; r < count; ++r) sums[r] = splat(0.f);
  const auto codes = [&](int step) LAMBDA_INLINE { return unpacked[step]; };
  const auto scale = [&](int part) LAMBDA_INLINE { return scales[part]; };
  const QuantizedGroup* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += count) {
    const G group = next_group<Block, kMaxPanelRows>(p.tiles[0], g, bases);
    const auto& packed = group.packed();
    add_group<G, First>([&](int step) LAMBDA_INLINE { return unpacked[step] = G::codes(packed, step); },
                        [&](int part) LAMBDA_INLINE { return scales[part] = group.scale(part); }, bases, rows, sums);
    for (int step = 0; kPairedRows && step < 8; step += 2) pair_steps(unpacked[step], unpacked[step + 1]);
    for (int r = First; r < count; r += kRowsAtOnce) {
      // Where the unpacked weights do not fit in registers, stop GCC from hoisting them, which would spill them again.
      if constexpr (kMaxAccumulators < 16) asm volatile("" : : "r"(unpacked), "r"(scales) : "memory");
      add_group<G, kRowsAtOnce, kPairedRows>(codes, scale, bases, rows + r, sums + r);
    }
  }
  for (int r = 0; r < count; ++r) store(p.outs[0] + r * p.out_stride, sums[r]);
}

// This version is for two tiles, which share each broadcast of a row's activations.
template <class Block>
NEVER_INLINE void multiply_two_tiles(const TileProduct& p) {
  using G = Group<Block>;
  Floats sums[kMaxPanelRows][2], scales[2][G::kParts], bases[2][2] = {};
  TileBytes unpacked[2][8];
  const int count = p.rows;
  for (int r = 0; r < count; ++r) sums[r][0] = sums[r][1] = splat(0.f);
  const QuantizedGroup* rows = p.activations;
  for (int g = 0, groups = p.inputs / kGroup; g < groups; ++g, rows += count) {
    unrolled<2>([&](auto t) LAMBDA_INLINE {
      const G group = next_group<Block, kMaxPanelRows>(p.tiles[t], g, bases[t]);
      const auto& packed = group.packed();
      UNROLL for (int step = 0; step < 8; ++step) unpacked[t][step] = {G::codes(packed, step)};
      UNROLL for (int part = 0; part < G::kParts; ++part) scales[t][part] = group.scale(part);
    });
    for (int r = 0; r < count; ++r) {
      // A store between the tiles would force the broadcasts to be repeated.
      Floats both[2] = {sums[r][0], sums[r][1]};
      unrolled<2>([&](auto t) LAMBDA_INLINE {
        add_group<G, 1>([&](int step) LAMBDA_INLINE { return unpacked[t][step]; },
                        [&](int part) LAMBDA_INLINE { return scales[t][part]; }, bases[t], rows + r, both + t);
      });
      sums[r][0] = both[0], sums[r][1] = both[1];
    }
  }
  for (int r = 0; r < count; ++r) unrolled<2>([&](auto t) { store(p.outs[t] + r * p.out_stride, sums[r][t]); });
}

template <class Block>
void multiply_quantized(const TileProduct& p) {
  if constexpr (kTwoTiles) {
    if (p.streams == 2 && p.rows > kStreamRows<Block>) return multiply_two_tiles<Block>(p);
  }
  if (p.streams > 1)
    return with_constant<kStreamRows<Block>>(p.rows, [&](auto rows) { multiply_few<Block, rows, true>(p); });
  if (p.rows <= kMaxRegisterRows)
    return with_constant<kMaxRegisterRows>(p.rows, [&](auto rows) { multiply_few<Block, rows, false>(p); });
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
