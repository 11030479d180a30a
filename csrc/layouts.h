// How weights, activations and cached keys and values lie in memory. No layout depends on the instruction set.
// A change to a weight layout needs a new kLayoutVersion, so that packed files on disk are rebuilt.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenleap {

constexpr int kLayoutVersion = 1;

constexpr int kTile = 16;   // outputs computed together; a matrix is a run of tiles, a tile a run of blocks
constexpr int kGroup = 32;  // inputs that share one activation scale

using Half = uint16_t;

// One step of a product: byte [output][i] belongs to that output's i-th input of the step. A group has 8 steps.
struct Line {
  uint8_t bytes[kTile][4];
};

// The codes (quantised weights) of one group. Step s has its low four bits in nibble s % 2 of low[s / 2].
struct Codes4 {
  Line low[4];
};
struct Codes5 {
  Line low[4];
  Line high;  // bit s is the fifth bit of step s
};
struct Codes6 {
  Line low[4];
  Line high[2];  // bit pair s % 4 of high[s / 4] holds the top bits of step s
};
struct Codes8 {
  Line whole[8];
};

// Four-bit codes that stand for the entries of a table, which fit `kBits` signed bits.
struct CodesIQ4 : Codes4 {
  static constexpr int kBits = 8;
  static constexpr int8_t kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
};
struct CodesFP4 : Codes4 {  // twice the values of E2M1
  static constexpr int kBits = 5;
  static constexpr int8_t kTable[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

struct BFloat16 {
  uint16_t bits;
};

// Q4_0, Q5_0, Q8_0, IQ4_NL and MXFP4: weight = scale * (code - 2^(bits - 1)), or scale * table[code]
template <class Codes, class Scale = Half>
struct ScaledBlock {
  static constexpr int kInputs = kGroup;
  Scale scale[kTile];
  Codes codes;
};

// Q4_1: weight = scale * code + base
struct AffineBlock {
  static constexpr int kInputs = kGroup;
  Half scale[kTile];
  Half base[kTile];
  Codes4 codes;
};

// Q4_K and Q5_K: weight = scale * group.scale * code - base * group.base
template <class Codes>
struct SuperBlock {
  static constexpr int kInputs = 8 * kGroup;
  Half scale[kTile];
  Half base[kTile];
  struct {
    int8_t scale[kTile];
    int8_t base[kTile];
    Codes codes;
  } groups[8];
};

// Q6_K: weight = scale * group.scale[half of the group] * (code - 32)
struct Q6SuperBlock {
  static constexpr int kInputs = 8 * kGroup;
  Half scale[kTile];
  struct {
    int8_t scale[2][kTile];
    Codes6 codes;
  } groups[8];
};

// IQ4_XS: weight = scale * group.scale * table[code]
struct IQ4SuperBlock {
  static constexpr int kInputs = 8 * kGroup;
  Half scale[kTile];
  struct {
    int8_t scale[kTile];
    CodesIQ4 codes;
  } groups[8];
};

using MicroscaledBlock = ScaledBlock<CodesFP4, BFloat16>;

// One input's weight for each output, unquantised.
template <class Element>
struct FloatBlock {
  static constexpr int kInputs = 1;
  Element values[kTile];
};

static_assert(sizeof(ScaledBlock<Codes4>) == kTile * 18 && sizeof(ScaledBlock<Codes5>) == kTile * 22);
static_assert(sizeof(ScaledBlock<Codes8>) == kTile * 34 && sizeof(AffineBlock) == kTile * 20);
static_assert(sizeof(SuperBlock<Codes4>) == kTile * 148 && sizeof(SuperBlock<Codes5>) == kTile * 180);
static_assert(sizeof(Q6SuperBlock) == kTile * 210 && sizeof(IQ4SuperBlock) == kTile * 138);

// Every weight format: its GGUF name, the bytes of one row's block in a file, and its packed block.
#define TOKENLEAP_FORMATS(X)           \
  X(F32, 4, FloatBlock<float>)         \
  X(F16, 2, FloatBlock<Half>)          \
  X(BF16, 2, FloatBlock<BFloat16>)     \
  X(Q4_0, 18, ScaledBlock<Codes4>)     \
  X(Q4_1, 20, AffineBlock)             \
  X(Q5_0, 22, ScaledBlock<Codes5>)     \
  X(Q8_0, 34, ScaledBlock<Codes8>)     \
  X(Q4_K, 144, SuperBlock<Codes4>)     \
  X(Q5_K, 176, SuperBlock<Codes5>)     \
  X(Q6_K, 210, Q6SuperBlock)           \
  X(IQ4_NL, 18, ScaledBlock<CodesIQ4>) \
  X(IQ4_XS, 136, IQ4SuperBlock)        \
  X(MXFP4, 17, MicroscaledBlock)

// One group of a row's activations, quantised for a product: value = scale * code.
struct QuantizedGroup {
  int8_t codes[kGroup];
  float scale;
  union {                // by the weights' Scaling, in kernels/unpack.h
    float total;         // Scaling::kWithBase: the sum of the values
    float offset_term;   // Scaling::kFloatOffset: -8 times that sum
    float second_scale;  // Scaling::kTwoActivationScales: the scale of the last 16 codes
  };
  int32_t start[2];  // what each part's integer sum starts from, so that it cancels the weights' offset
};
static_assert(sizeof(QuantizedGroup) == 48);

// Keys and values lie in pages of kPage slots. A page of one head's keys is [dim][kPage], so that scores need no
// horizontal sum, and a page of its values is [kPage][dim]. `dim` is padded to a multiple of 16. An element is a Half
// or, in a quantised cache, an int8_t; there each page ends with a float scale for each slot.
//
// A block is the memory of kBlock slots, and is what sequences share. For each layer and head it holds the pages of
// keys and then the pages of values, since memory is read at full speed only in long runs.
//
// In a latent cache a slot's value is also its key. It has only the pages of values.
constexpr int kPage = 64;
constexpr int kBlockPages = 4, kBlock = kBlockPages * kPage;

struct HeadCache {
  uint8_t* const* blocks;  // the sequence's block table
  size_t offset;           // of this head's keys in a block
  int dim;
  bool quantized;
  bool latent;
};

static inline size_t page_bytes(int dim, bool quantized) {
  return kPage * (quantized ? dim + sizeof(float) : dim * sizeof(Half));
}

struct Page {
  uint8_t* keys;
  uint8_t* values;
};

static inline Page page_of(const HeadCache& cache, int slot) {
  const size_t bytes = page_bytes(cache.dim, cache.quantized);
  uint8_t* keys = cache.blocks[slot / kBlock] + cache.offset + slot % kBlock / kPage * bytes;
  return {keys, cache.latent ? keys : keys + kBlockPages * bytes};
}

static inline float* scales_of(uint8_t* page, int dim) { return reinterpret_cast<float*>(page + kPage * dim); }

template <class Element>
struct SlotData {
  Element* key;  // its dimensions are kPage apart
  Element* value;
  float* key_scale;  // these two only in a quantised cache
  float* value_scale;
};

template <class Element>
static inline SlotData<Element> slot_data(const HeadCache& cache, int slot) {
  const int row = slot % kPage, dim = cache.dim;
  const Page page = page_of(cache, slot);
  return {reinterpret_cast<Element*>(page.keys) + row, reinterpret_cast<Element*>(page.values) + row * dim,
          scales_of(page.keys, dim) + row, scales_of(page.values, dim) + row};
}

}  // namespace tokenleap
