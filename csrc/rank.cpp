#include "rank.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "elementary.h"

namespace tokenleap {
namespace {

bool before(const Ranked& a, const Ranked& b) { return a.score > b.score || (a.score == b.score && a.token < b.token); }

// Output number `token` of the SplitMix64 generator seeded with `key`, as a Gumbel variate in (-3.7, 36.8).
double gumbel(uint64_t key, int token) {
  uint64_t z = key + 0x9e3779b97f4a7c15 * (uint64_t(token) + 1);
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  z ^= z >> 31;
  return -elementary::log(-elementary::log((double(z >> 12) + 0.5) * 0x1p-52));
}

float exp_of(float x) { return float(elementary::exp(x)); }

// A row of logits, which threads scan in slices. Their size is fixed, so that sums do not depend on the threads.
struct Logits {
  static constexpr int kSlice = 8192;

  template <class Scan>
  auto by_slice(const Scan& scan) const {
    std::vector<decltype(scan(0, 0))> results((n + kSlice - 1) / kSlice);
    pool.run(int(results.size()), [&](int i, int) { results[i] = scan(i * kSlice, std::min(kSlice, n - i * kSlice)); });
    return results;
  }

  std::vector<Ranked> top(size_t k, float floor) const {
    std::vector<Ranked> best;
    int first = 0;
    for (const auto& own : by_slice([&](int start, int size) { return largest(values + start, size, k, floor); })) {
      for (const Ranked& entry : own) best.push_back({first + entry.token, entry.score});
      first += kSlice;
    }
    std::sort(best.begin(), best.end(), before);
    best.resize(std::min(k, best.size()));
    return best;
  }

  float exp_sum(float shift, float scale) const {
    const auto sums =
        by_slice([&](int start, int size) { return kernels.exp_sum(values + start, size, shift, scale); });
    return std::accumulate(sums.begin(), sums.end(), 0.f);
  }

  const Kernels& kernels;
  Pool& pool;
  const float* values;
  int n;
};

// The tokens that pass top-k, then top-p, then min-p, each scored (logit - peak) / temperature.
std::vector<Ranked> filtered(const Logits& row, const SamplingFilter& filter, float peak) {
  const float* logits = row.values;
  const int n = row.n;
  const bool all = filter.top_k <= 0 || filter.top_k >= n;
  // Tokens that score below -max_gap can be left out: no noise makes up 41, and with top-p, all of them together
  // have a probability below 1 - top_p. Those well below min-p would be dropped anyway.
  float max_gap = all && filter.top_p < 1.f ? -float(elementary::log((1.f - filter.top_p) / float(n))) : 41.f;
  if (all && filter.min_p > 0.f) max_gap = std::min(max_gap, 0.01f - float(elementary::log(filter.min_p)));
  const float floor = std::nextafter(peak - max_gap * filter.temperature, -INFINITY);
  std::vector<Ranked> kept;
  if (all && !(filter.top_p < 1.f)) {  // Nothing depends on the tokens' order, so the vocabulary need not be sorted.
    for (int i = 0; i < n; ++i) {
      if (!(logits[i] > floor)) continue;
      const float score = (logits[i] - peak) / filter.temperature;
      if (!(filter.min_p > 0.f && score < 0.f && exp_of(score) < filter.min_p)) kept.push_back({i, score});
    }
    return kept;
  }
  kept = all ? largest(logits, n, n, floor) : row.top(filter.top_k, floor);
  double total = 0, covered = 0;
  for (Ranked& entry : kept) total += exp_of(entry.score = (entry.score - peak) / filter.temperature);
  if (all) total = row.exp_sum(peak, std::min(1.f / filter.temperature, 1e30f));
  size_t count = 1;
  for (; count < kept.size(); ++count) {
    covered += exp_of(kept[count - 1].score);
    if ((filter.top_p < 1.f && covered >= filter.top_p * total) || exp_of(kept[count].score) < filter.min_p) break;
  }
  kept.resize(count);
  return kept;
}

// A token that has passed the filters so far.
struct Candidate {
  Ranked ranked;
  double weight;  // It is exp(logit - peak).
};

double total_weight(const std::vector<Candidate>& kept) {
  return std::accumulate(kept.begin(), kept.end(), 0., [](double sum, const Candidate& c) { return sum + c.weight; });
}

// The standard deviation of the logits that are not ruled out.
double deviation(const float* logits, int n, float peak) {
  double count = 0, sum = 0, squares = 0;
  for (int i = 0; i < n; ++i) {
    const double gap = double(logits[i]) - peak;
    if (gap > -INFINITY) count += 1, sum += gap, squares += gap * gap;
  }
  return std::sqrt(std::max(squares / count - sum / count * (sum / count), 0.));
}

// Keeps the first candidates in an order, until their weight is enough. Few usually are, so it sorts in growing parts.
template <class Order, class Enough>
void keep_first(std::vector<Candidate>& kept, const Order& order, const Enough& enough) {
  double weight = 0;
  for (size_t count = 0, sorted = 0; count < kept.size();) {
    if (count == sorted) {
      sorted = std::min(kept.size(), 16 * sorted + 128);
      std::partial_sort(kept.begin() + count, kept.begin() + sorted, kept.end(), order);
    }
    weight += kept[count++].weight;
    if (enough(weight)) kept.resize(count);
  }
}

bool likelier(const Candidate& a, const Candidate& b) { return before(a.ranked, b.ranked); }

// A token's surprise less the entropy equals the mean logit, weighted by probability, less its own logit.
void keep_typical(std::vector<Candidate>& kept, double typical_p) {
  const double total = total_weight(kept);
  double mean = 0;
  for (const Candidate& c : kept) mean += c.weight / total * c.ranked.score;
  const auto nearer = [mean](const Candidate& a, const Candidate& b) {
    const double from_a = std::fabs(a.ranked.score - mean), from_b = std::fabs(b.ranked.score - mean);
    return from_a < from_b || (from_a == from_b && likelier(a, b));
  };
  keep_first(kept, nearer, [&](double weight) { return weight > typical_p * total; });
}

template <class Test>
void drop_if(std::vector<Candidate>& kept, const Test& test) {
  kept.erase(std::remove_if(kept.begin(), kept.end(), test), kept.end());
}

void exclude_top_choices(std::vector<Candidate>& kept, double threshold) {
  const double least = threshold * total_weight(kept);
  Candidate last = *std::min_element(kept.begin(), kept.end(), likelier);
  for (const Candidate& c : kept) {
    if (c.weight >= least && likelier(last, c)) last = c;
  }
  drop_if(kept, [&](const Candidate& c) { return likelier(c, last); });
}

}  // namespace

void narrow(float* logits, int n, const Narrowing& by) {
  const bool all = by.top_k <= 0 || by.top_k >= n;
  const std::vector<Ranked> best = largest(logits, n, all ? 1 : by.top_k, -INFINITY);
  if (best.empty() || !std::isfinite(best[0].score)) return;
  const float peak = best[0].score;
  double floor = by.top_n_sigma > 0 ? peak - by.top_n_sigma * deviation(logits, n, peak) : -INFINITY;
  const double min_gap = by.min_p > 1e-300 ? elementary::log(by.min_p) : -INFINITY;
  // If no filter needs the total of all tokens, min-p can go first, and spare the work for most of the vocabulary.
  if (!(by.typical_p < 1) && !(by.top_p < 1)) floor = std::max(floor, peak + min_gap);

  std::vector<Candidate> kept;
  const auto consider = [&](Ranked each) {
    const double logit = each.score;
    if (logit >= floor && logit > -INFINITY) kept.push_back({each, elementary::exp(logit - peak)});
  };
  if (all) {
    for (int i = 0; i < n; ++i) consider({i, logits[i]});
  } else {
    std::for_each(best.begin(), best.end(), consider);
  }

  if (by.typical_p < 1) keep_typical(kept, by.typical_p);
  if (by.top_p < 1) {
    const double wanted = by.top_p * total_weight(kept);
    keep_first(kept, likelier, [&](double weight) { return weight >= wanted; });
  }
  const double least = std::min_element(kept.begin(), kept.end(), likelier)->ranked.score + min_gap;
  drop_if(kept, [&](const Candidate& c) { return c.ranked.score < least; });
  if (by.xtc_threshold < 1) exclude_top_choices(kept, by.xtc_threshold);

  std::fill(logits, logits + n, -INFINITY);
  for (const Candidate& c : kept) logits[c.ranked.token] = c.ranked.score;
}

// This is the Z algorithm, from the end backwards. The tokens in (low, high] are known to equal the last ones.
void repeat_lengths(const int32_t* tokens, int n, int32_t* lengths) {
  if (n) lengths[n - 1] = n;
  for (int i = n - 2, low = n - 1, high = n - 1; i >= 0; --i) {
    int length = i > low ? std::min(lengths[n - 1 - (high - i)], i - low) : 0;
    while (length <= i && tokens[i - length] == tokens[n - 1 - length]) ++length;
    lengths[i] = length;
    if (i - length < low) low = i - length, high = i;
  }
}

std::vector<Ranked> largest(const float* values, int n, size_t k, float floor) {
  std::vector<Ranked> best;
  for (int start = 0; start < n; start += 64) {
    const int end = std::min(n, start + 64);
    int above = 0;  // This loop vectorises, and rules out nearly every run of 64.
    for (int i = start; i < end; ++i) above |= values[i] > floor;
    for (int i = start; above && i < end; ++i) {
      if (values[i] > floor) best.push_back({i, values[i]});
    }
    if (best.size() >= 2 * k) {
      std::nth_element(best.begin(), best.begin() + (k - 1), best.end(), before);
      best.resize(k);
      floor = best.back().score;
    }
  }
  std::sort(best.begin(), best.end(), before);
  best.resize(std::min(k, best.size()));
  return best;
}

std::vector<Ranked> rank(const Kernels& kernels, Pool& pool, const float* logits, int n, const SamplingFilter& filter,
                         uint64_t key, int count, const int32_t* noise_ids) {
  const bool greedy = !(filter.temperature > 0.f);
  const Logits row{kernels, pool, logits, n};
  std::vector<Ranked> best = row.top(greedy ? std::max(count, 1) : 1, -INFINITY);
  if (best.empty() || !std::isfinite(best[0].score)) return {};
  const float peak = best[0].score;
  if (greedy) {
    const float total = row.exp_sum(peak, 1.f);
    if (!std::isfinite(total)) return {};
    for (Ranked& entry : best) entry.score = exp_of(entry.score - peak) / total;
    return best;
  }

  best = filtered(row, filter, peak);
  // Without a filter, the candidates are most of the vocabulary, so threads share them.
  const auto rescore = [&](const auto& score_of) {
    constexpr size_t kPerTask = 512;
    pool.run(int((best.size() + kPerTask - 1) / kPerTask), [&](int task, int) {
      for (size_t i = task * kPerTask; i < std::min((task + 1) * kPerTask, best.size()); ++i) {
        best[i].score = score_of(best[i]);
      }
    });
  };
  rescore([&](Ranked each) { return float(each.score + gumbel(key, noise_ids ? noise_ids[each.token] : each.token)); });
  const size_t wanted = std::min<size_t>(std::max(count, 1), best.size());
  std::partial_sort(best.begin(), best.begin() + wanted, best.end(), before);
  const float top = best[0].score;
  rescore([&](Ranked each) { return exp_of((each.score - top) * filter.temperature); });
  float total = 0.f;
  for (const Ranked& entry : best) total += entry.score;
  best.resize(wanted);
  for (Ranked& entry : best) entry.score /= total;
  return best;
}

}  // namespace tokenleap
