// Top-k and argmax with noise over one row of logits.
#pragma once

#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tokenleap {

struct SamplingFilter {
  float temperature;  // A temperature of 0 means no noise, and no filters.
  int top_k;          // A top_k of 0 keeps all tokens.
  float top_p;
  float min_p;
};

struct Ranked {
  int token;
  float score;
};

// The k largest values above `floor`, in order, ties to the lowest index.
std::vector<Ranked> largest(const float* values, int n, size_t k, float floor);

// Returns the best `count` tokens by logit + temperature x Gumbel noise among those that pass the filter, ties to the
// lowest id. The noise is a function of `key` and the token alone. Each score returned is the token's probability in a
// softmax over those sums. The list is empty if the best logit is not finite.
// With `noise_ids` [n], token t takes the noise of token noise_ids[t].
std::vector<Ranked> rank(const Kernels&, Pool&, const float* logits, int n, const SamplingFilter&, uint64_t key,
                         int count, const int32_t* noise_ids = nullptr);

}  // namespace tokenleap
