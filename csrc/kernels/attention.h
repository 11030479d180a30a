// Attention of a few queries over one head's half-precision cache. Included through table.h.
//
// A query's result depends on what it sees and in which order, never on the slots that hold it:
// a score is summed within one lane; the softmax runs over scores laid out by position; and values are added in slot
// order, in which ancestors keep their order and every hidden slot adds an exact zero.

constexpr float kHidden = -__builtin_inff();

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  const SlotData to = slot_data(cache, slot);
  // The cache stays finite, or a hidden slot's zero weight would not cancel it.
  const auto finite = [](Floats x) { return min(max(x, splat(-65504.f)), splat(65504.f)); };
  for (int i = 0; i < cache.dim; i += kTile) {
    Half rounded[kTile];
    store(rounded, finite(load_some(key + i, head_dim - i)));
    for (int j = 0; j < kTile; ++j) to.key[(i + j) * kTile] = rounded[j];
    store(to.value + i, finite(load_some(value + i, head_dim - i)));
  }
}

// Scores of Q queries for a page of keys, B runs of sixteen at a time.
template <int Q, int B = Q == 1   ? 4
                         : Q == 2 ? 2
                                  : 1>
NEVER_INLINE void score_page(const Attention& a, int first_query, const Half* keys, size_t next_page, float* scores) {
  const float* q[Q];
  unrolled<Q>([&](auto i) { q[i] = a.queries[first_query + i].q; });
  const int run = a.cache.dim * kTile;
  for (int first = 0; first < kPage / kTile; first += B, keys += B * run) {
    Floats sums[Q][B];
    unrolled<Q * B>([&](auto i) { sums[i / B][i % B] = splat(0.f); });
    for (int d = 0; d < a.head_dim; ++d) {
      prefetch<B * kTile * sizeof(Half)>(keys + d * B * kTile, next_page);
      unrolled<B>([&](auto b) LAMBDA_INLINE {
        const Floats key = load(keys + b * run + d * kTile);
        unrolled<Q>([&](auto i) LAMBDA_INLINE { sums[i][b] = multiply_add(splat(q[i][d]), key, sums[i][b]); });
      });
    }
    unrolled<Q * B>([&](auto i) {
      store(scores + i / B * a.scores_stride + (first + i % B) * kTile, sums[i / B][i % B] * splat(a.scale));
    });
  }
}

// Turns one query's scores for the `span` slots from `begin` into unnormalised weights, and returns their sum.
inline float soften(const Query& query, int begin, int span, float cap, float* scores) {
  for (int i = 0; cap != 0.f && i < span; i += kTile) {
    store(scores + i, splat(cap) * hyperbolic_tangent(load(scores + i) / splat(cap)));
  }
  const int dense = query.dense - begin;
  for (int i = 0; i < query.branch_length; ++i) scores[dense + i] = scores[query.branch[i] - begin];
  for (int i = 0; i < query.first - begin; ++i) scores[i] = kHidden;
  for (int i = dense + query.branch_length; i < span; ++i) scores[i] = kHidden;

  Floats peaks = splat(query.sink), total = splat(0.f);
  for (int i = 0; i < span; i += kTile) peaks = max(peaks, load(scores + i));
  const Floats peak = splat(max_lanes(peaks));
  for (int i = 0; i < span; i += kTile) {
    const Floats weight = exponential(load(scores + i) - peak);
    store(scores + i, weight);
    total = total + weight;
  }

  for (int i = query.branch_length - 1; i >= 0; --i) {
    const float weight = scores[dense + i];
    scores[dense + i] = 0.f;
    scores[query.branch[i] - begin] = weight;
  }
  return sum_lanes(total) + max_lanes(exponential(splat(query.sink) - peak));
}

// Adds a page's first `slots` values, D runs of sixteen dimensions of them, to the sums of Q queries.
template <int Q, int D>
NEVER_INLINE void mix_values(const Attention& a, const Half* values, size_t ahead, int slots, const float* weights,
                             float* out) {
  const int dim = a.cache.dim;
  const size_t stride = a.scores_stride;
  Floats sums[Q][D];
  unrolled<Q * D>([&](auto i) { sums[i / D][i % D] = load(out + i / D * dim + i % D * kTile); });
  for (int s = 0; s < slots; ++s) {
    prefetch<D * kTile * sizeof(Half)>(values + s * D * kTile, ahead);
    unrolled<D>([&](auto d) LAMBDA_INLINE {
      const Floats value = load(values + s * dim + d * kTile);
      unrolled<Q>([&](auto i)
                      LAMBDA_INLINE { sums[i][d] = multiply_add(splat(weights[i * stride + s]), value, sums[i][d]); });
    });
  }
  unrolled<Q * D>([&](auto i) { store(out + i / D * dim + i % D * kTile, sums[i / D][i % D]); });
}

template <int Q, int D = Q == 1   ? 4
                         : Q == 2 ? 2
                                  : 1>
void mix_page(const Attention& a, const Half* values, size_t next_page, int slots, const float* weights, float* out) {
  // Each call fetches the next stretch of the following page, so that it too arrives as one stream.
  const auto ahead = [&](int d) { return next_page + d * (kPage - 1) * sizeof(Half); };
  int d = 0;
  for (; d + D * kTile <= a.cache.dim; d += D * kTile)
    mix_values<Q, D>(a, values + d, ahead(d), slots, weights, out + d);
  for (; d < a.cache.dim; d += kTile) mix_values<Q, 1>(a, values + d, ahead(d), slots, weights, out + d);
}

void attend(const Attention& a) {
  const int dim = a.cache.dim;
  const size_t to_values = size_t(kPage) * dim;
  // Calls body(query count, first query, page's data, bytes to the data wanted next, slot) page by page.
  const auto sweep = [&](size_t offset, const Half* afterwards, const auto& body) {
    for (int slot = a.begin; slot < a.end; slot += kPage) {
      const Half* data = page_of(a.cache, slot) + offset;
      const Half* next = slot + kPage < a.end ? page_of(a.cache, slot + kPage) + offset : afterwards;
      for (int first = 0; first < a.count; first += 4) {
        with_constant<4>(smaller(4, a.count - first),
                         [&](auto count) { body(count, first, data, uintptr_t(next) - uintptr_t(data), slot); });
      }
    }
  };
  const auto scores_at = [&](int query, int slot) { return a.scores + query * a.scores_stride + (slot - a.begin); };
  const Half* first_values = page_of(a.cache, a.begin) + to_values;
  const Half* next_head = first_values + to_values;

  sweep(0, first_values, [&](auto count, int first, const Half* keys, size_t next, int slot) {
    score_page<count>(a, first, keys, next, scores_at(first, slot));
  });
  float totals[kQueries];
  const int span = (a.end - a.begin + kTile - 1) / kTile * kTile;
  for (int i = 0; i < a.count; ++i) totals[i] = soften(a.queries[i], a.begin, span, a.cap, scores_at(i, a.begin));
  for (int i = 0; i < a.count * dim; ++i) a.sums[i] = 0.f;
  sweep(to_values, next_head, [&](auto count, int first, const Half* values, size_t next, int slot) {
    mix_page<count>(a, values, next, smaller(kPage, a.end - slot), scores_at(first, slot), a.sums + first * dim);
  });
  for (int i = 0; i < a.count; ++i) {
    for (int d = 0; d < dim; d += kTile) {
      store_some(a.queries[i].out + d, load(a.sums + i * dim + d) / splat(totals[i]), a.head_dim - d);
    }
  }
}
