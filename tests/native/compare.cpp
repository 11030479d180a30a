// Checks one instruction set without Python, so that it can run under an emulator: each kernel must come close to the
// portable one, and give a row the same bits whatever rows it is given with. KERNELS names the set's table.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "cache.h"
#include "dispatch.h"
#include "isa/isa.h"
#include "matrix.h"

using namespace tokenleap;

namespace {

using Floats = std::vector<float>;

const Kernels& tested = KERNELS;
std::mt19937 generator(1);
int checks = 0, failures = 0;

Floats normal(size_t count, float deviation = 1.f) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>(0.f, deviation)(generator);
  return values;
}

// `tolerance` is a fraction of the largest expected value. All zeros are no evidence, and fail.
void expect(const std::string& what, const Floats& got, const Floats& expected, float tolerance) {
  float peak = 0.f;
  for (float value : expected) peak = std::max(peak, std::fabs(value));
  const auto close = [&](float a, float b) { return std::fabs(a - b) <= tolerance * peak; };
  const bool good =
      peak > 0.f && std::isfinite(peak) && std::equal(got.begin(), got.end(), expected.begin(), expected.end(), close);
  ++checks, failures += !good;
  if (!good) std::printf("%s: %s is wrong\n", tested.name, what.c_str());
}

// `run(kernels, out)` writes `count` values.
template <class Run>
void compare(const std::string& what, size_t count, const Run& run) {
  Floats got(count), expected(count);
  run(tested, got.data()), run(kPortable, expected.data());
  expect(what, got, expected, 1e-5f);
}

// Random codes, between scales of a sensible size.
std::vector<uint8_t> random_tile(const MatrixShape& shape) {
  std::vector<uint8_t> file(kTile * shape.file_row_bytes()), packed(shape.packed_bytes());
  for (uint8_t& byte : file) byte = uint8_t(generator());
  const int size = shape.info->file_bytes;
  for (size_t block = 0; block < file.size(); block += size) {
    for (int top : {1, std::min(3, size - 1), size - 1}) file[block + top] = (file[block + top] & 0x81) | 0x3c;
    if (shape.info->format == Format::MXFP4) file[block] = 124 + file[block] % 4;
  }
  Pool pool(1);
  pack(pool, shape, file.data(), packed.data());
  return packed;
}

void check_products(const FormatInfo& info) {
  constexpr int kInputs = 512;
  const std::vector<uint8_t> tile = random_tile(MatrixShape(info.name, kTile, kInputs));
  Floats x = normal(kMaxPanelRows * kInputs);
  std::fill_n(x.begin(), kGroup, 1.f);  // the largest integer sums
  const auto multiply = [&](const Kernels& kernels, int first, int rows, float* out) {
    const FormatKernels& format = kernels.formats[int(info.format)];
    std::vector<QuantizedGroup> activations(rows * kInputs / kGroup);
    for (int row = 0; format.quantize_row && row < rows; ++row) {
      format.quantize_row(&x[(first + row) * kInputs], kInputs, &activations[row], rows);
    }
    format.multiply({{tile.data()}, {out}, 1, kInputs, rows, activations.data(), &x[first * kInputs], kInputs, kTile});
  };
  const std::string name = info.name;
  compare(name + " product", kMaxPanelRows * kTile,
          [&](const Kernels& k, float* out) { multiply(k, 0, kMaxPanelRows, out); });
  compare(name + " row", kTile * kInputs, [&](const Kernels& k, float* out) {
    for (int i = 0; i < kTile; ++i) k.formats[int(info.format)].read_row(tile.data(), i, kInputs, out + i * kInputs);
  });
  Floats alone(kMaxPanelRows * kTile);
  for (int row = 0; row < kMaxPanelRows; ++row) multiply(tested, row, 1, &alone[row * kTile]);
  for (int rows = 2; rows <= kMaxPanelRows; ++rows) {
    Floats together(rows * kTile);
    multiply(tested, kMaxPanelRows - rows, rows, together.data());
    expect(name + " in " + std::to_string(rows) + " rows", together, {alone.end() - rows * kTile, alone.end()}, 0.f);
  }
}

// After kDense committed slots come siblings, each of which sees those and itself.
void check_attention(int head_dim, bool quantized, bool latent) {
  constexpr int kDense = 5 * kPage - 7, kSlots = kDense + kMaxQueries, kStride = 6 * kPage;
  const AttentionShape shape(2, head_dim, quantized, latent);
  const Floats q = normal(kMaxQueries * head_dim), k = normal(kSlots * head_dim), v = normal(kSlots * head_dim);
  const auto attend = [&](const Kernels& kernels, int first, int count, float* out) {
    std::vector<uint8_t> one(shape.bytes()), two(shape.bytes());
    const BlockTable table{shape.bytes(), {one.data(), two.data()}};
    const HeadCache cache = AttentionLayer{shape, &table, 0}.head(1);
    for (int slot = 0; slot < kDense + count; ++slot) {
      const int at = (slot < kDense ? slot : slot + first) * head_dim;
      kernels.store(cache, slot, &k[at], &v[at], head_dim);
    }
    int slots[kMaxQueries];
    std::iota(slots, slots + kMaxQueries, kDense);
    std::vector<Query> queries;
    for (int i = 0; i < count; ++i) {
      queries.push_back({&q[(first + i) * head_dim], out + i * head_dim, 3, kDense, &slots[i], 1, 0.5f});
    }
    Floats scores(count * kStride), sums(count * shape.dim);
    kernels.attend(
        {cache, head_dim, 0.2f, 8.f, queries.data(), count, 0, kDense + count, scores.data(), kStride, sums.data()});
  };
  const std::string name =
      std::string(quantized ? "8-bit " : "") + (latent ? "latent " : "") + "attention of " + std::to_string(head_dim);
  compare(name, kMaxQueries * head_dim,
          [&](const Kernels& kernels, float* out) { attend(kernels, 0, kMaxQueries, out); });
  Floats alone(kMaxQueries * head_dim);
  for (int i = 0; i < kMaxQueries; ++i) attend(tested, i, 1, &alone[i * head_dim]);
  for (int count : {2, 3, 4, 7, kMaxQueries}) {
    Floats together(count * head_dim);
    attend(tested, 0, count, together.data());
    expect(name + " in a tree", together, {alone.begin(), alone.begin() + together.size()}, 0.f);
  }
}

void check_rowwise() {
  constexpr int n = 100, kKeys = 12;
  const Floats x = normal(n, 8.f), y = normal(n), state = normal(kKeys * kTile);
  compare("norm", n, [&](const Kernels& k, float* out) { k.rms_norm(x.data(), y.data(), 1e-6f, n, out); });
  compare("rope", n, [&](const Kernels& k, float* out) { k.apply_rope(x.data(), y.data(), 21, n / 2, 2, out); });
  compare("exp_sum", 1, [&](const Kernels& k, float* out) { *out = k.exp_sum(x.data(), n, 30.f, 0.5f); });
  for (ActivationKind kind :
       {ActivationKind::kSilu, ActivationKind::kGelu, ActivationKind::kSigmoid, ActivationKind::kTanh}) {
    compare("activation", n, [&](const Kernels& k, float* out) { k.activate(kind, x.data(), y.data(), n, out); });
  }
  compare("delta rule", (kKeys + 1) * kTile, [&](const Kernels& k, float* out) {
    k.delta_step({state.data(), out + kTile, kKeys, y.data(), x.data(), 0.9f, 0.4f, &y[kKeys], out});
  });
  // NaN must not reach the cache: a masked slot has weight 0, and 0 * NaN is NaN.
  compare("clamping", kTile, [&](const Kernels& k, float* out) {
    const AttentionShape shape(1, kTile, false, false);
    std::vector<uint8_t> memory(shape.bytes());
    const BlockTable table{shape.bytes(), {memory.data()}};
    const HeadCache cache = AttentionLayer{shape, &table, 0}.head(0);
    const float wild[kTile] = {NAN, INFINITY, -INFINITY, 1e9f, 3.f};
    k.store(cache, 0, wild, wild, kTile);
    std::copy_n(slot_data<Half>(cache, 0).value, kTile, out);
  });
}

}  // namespace

int main() {
  for (const FormatInfo& info : formats()) check_products(info);
  for (int head_dim : {24, 64, 208}) {
    for (bool latent : {false, true}) check_attention(head_dim, false, latent), check_attention(head_dim, true, latent);
  }
  check_rowwise();
#ifdef TOKENLEAP_ARM
  expect("the choice at run time", {float(usable_kernels()[0] == &tested)}, {1.f}, 0.f);
#endif
  std::printf("%s: %d of %d checks passed\n", tested.name, checks - failures, checks);
  return failures > 0;
}
