// The arithmetic of sampling: filters, top-k and argmax with noise over one row of logits.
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

// Filters that see the logits before any temperature. Each works on the tokens that the one before it kept.
struct Narrowing {
  double top_n_sigma;    // Keeps logits within this many standard deviations of the best. 0 or less is off.
  int top_k;             // 0 is off.
  double typical_p;      // Keeps this much probability, from the tokens whose surprise is nearest the entropy.
  double top_p;          // 1 is off, as for typical_p.
  double min_p;          // 0 is off.
  double xtc_threshold;  // Of the tokens that are at least this likely, keeps only the least likely. 1 is off.
};

// Sets the logits that do not pass to -inf. At least one passes, unless the best is not finite: then none is changed.
void narrow(float* logits, int n, const Narrowing&);

// lengths[i] is the number of tokens, ending at i, that equal the last tokens of all n.
void repeat_lengths(const int32_t* tokens, int n, int32_t* lengths);

}  // namespace tokenleap
