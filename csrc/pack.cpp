#include <cstring>
#include <stdexcept>

#include "matrix.h"

namespace tokenleap {
namespace {

Half half_at(const uint8_t* p) { return Half(p[0] | p[1] << 8); }

// Each `put` writes one output's codes of a group, given code(i) for input i, into a zeroed block.
template <class Code>
void put_low(Line* low, int lane, const Code& code) {
  for (int line = 0; line < 4; ++line) {
    for (int i = 0; i < 4; ++i)
      low[line].bytes[lane][i] = (code(8 * line + i) & 15) | (code(8 * line + 4 + i) & 15) << 4;
  }
}
template <class Code>
void put(Codes4& out, int lane, const Code& code) {
  put_low(out.low, lane, code);
}
template <class Code>
void put(Codes5& out, int lane, const Code& code) {
  put_low(out.low, lane, code);
  for (int i = 0; i < kGroup; ++i) out.high.bytes[lane][i % 4] |= code(i) >> 4 << i / 4;
}
template <class Code>
void put(Codes6& out, int lane, const Code& code) {
  put_low(out.low, lane, code);
  for (int i = 0; i < kGroup; ++i) out.high[i / 16].bytes[lane][i % 4] |= code(i) >> 4 << i / 4 % 4 * 2;
}

// In the 32-input file formats, byte i holds the inputs i and i + 16.
int split_nibble(const uint8_t* bytes, int i) { return bytes[i % 16] >> i / 16 * 4 & 15; }

// Each `place` copies one row's block from a file into one lane. The comments give the file's fields in order.
template <class Element>
void place(FloatBlock<Element>& block, int lane, const uint8_t* file) {
  std::memcpy(&block.values[lane], file, sizeof(Element));
}

// Q4_0 and IQ4_NL: scale, 16 bytes of nibbles
template <class Codes>
void place(ScaledBlock<Codes>& block, int lane, const uint8_t* file) {
  block.scale[lane] = half_at(file);
  put(block.codes, lane, [&](int i) { return split_nibble(file + 2, i); });
}

// MXFP4: an exponent with a bias of 127, 16 bytes of nibbles. The scale is halved, since the table is doubled.
void place(MicroscaledBlock& block, int lane, const uint8_t* file) {
  block.scale[lane].bits = uint16_t(file[0] < 2 ? 0x20 << file[0] : (file[0] - 1) << 7);
  put(block.codes, lane, [&](int i) { return split_nibble(file + 1, i); });
}

// IQ4_XS: scale, the top two bits of eight scales, their low nibbles, 16 bytes of nibbles a group
void place(IQ4SuperBlock& block, int lane, const uint8_t* file) {
  block.scale[lane] = half_at(file);
  for (int g = 0; g < 8; ++g) {
    const int low = file[4 + g / 2] >> g % 2 * 4 & 15, high = half_at(file + 2) >> 2 * g & 3;
    block.groups[g].scale[lane] = int8_t((low | high << 4) - 32);
    put(block.groups[g].codes, lane, [&](int i) { return split_nibble(file + 8 + 16 * g, i); });
  }
}

// Q4_1: scale, base, 16 bytes of nibbles
void place(AffineBlock& block, int lane, const uint8_t* file) {
  block.scale[lane] = half_at(file);
  block.base[lane] = half_at(file + 2);
  put(block.codes, lane, [&](int i) { return split_nibble(file + 4, i); });
}

// Q5_0: scale, 32 fifth bits, 16 bytes of nibbles
void place(ScaledBlock<Codes5>& block, int lane, const uint8_t* file) {
  block.scale[lane] = half_at(file);
  put(block.codes, lane, [&](int i) { return split_nibble(file + 6, i) | (file[2 + i / 8] >> i % 8 & 1) << 4; });
}

// Q8_0: scale, 32 signed bytes
void place(ScaledBlock<Codes8>& block, int lane, const uint8_t* file) {
  block.scale[lane] = half_at(file);
  for (int i = 0; i < kGroup; ++i) block.codes.whole[i / 4].bytes[lane][i % 4] = file[2 + i] ^ 0x80;
}

// Q4_K and Q5_K: scale, base, sixteen 6-bit numbers in 12 bytes, (Q5_K) 32 bytes of fifth bits, 128 bytes of nibbles
template <class Codes>
void place(SuperBlock<Codes>& block, int lane, const uint8_t* file) {
  constexpr bool kFiveBits = sizeof(Codes) == sizeof(Codes5);
  const uint8_t *six = file + 4, *fifth = file + 16, *nibbles = file + (kFiveBits ? 48 : 16);
  block.scale[lane] = half_at(file);
  block.base[lane] = half_at(file + 2);
  for (int g = 0; g < 8; ++g) {
    // The first four scales and bases have a byte each, whose spare bits top up the nibbles of the last four.
    const auto number = [&](int kind) {
      const uint8_t own = six[4 * kind + g % 4];
      return int8_t(g < 4 ? own & 63 : (six[8 + g % 4] >> 4 * kind & 15) | own >> 6 << 4);
    };
    block.groups[g].scale[lane] = number(0);
    block.groups[g].base[lane] = number(1);
    put(block.groups[g].codes, lane, [&](int i) {
      return (nibbles[g / 2 * 32 + i] >> g % 2 * 4 & 15) | (kFiveBits ? (fifth[i] >> g & 1) << 4 : 0);
    });
  }
}

// Q6_K: 128 bytes of nibbles, 64 bytes of bit pairs, 16 signed scales, scale
void place(Q6SuperBlock& block, int lane, const uint8_t* file) {
  block.scale[lane] = half_at(file + 208);
  for (int g = 0; g < 8; ++g) {
    for (int half = 0; half < 2; ++half) block.groups[g].scale[half][lane] = int8_t(file[192 + 2 * g + half]);
    const uint8_t *nibbles = file + g / 4 * 64 + g % 2 * 32, *pairs = file + 128 + g / 4 * 32;
    put(block.groups[g].codes, lane,
        [&](int i) { return (nibbles[i] >> g / 2 % 2 * 4 & 15) | (pairs[i] >> g % 4 * 2 & 3) << 4; });
  }
}

template <class Block>
void pack_as(Pool& pool, const MatrixShape& shape, const uint8_t* rows, uint8_t* packed) {
  pool.run(shape.tiles(), [&](int tile, int) {
    Block* blocks = reinterpret_cast<Block*>(packed + tile * shape.tile_bytes());
    std::memset(blocks, 0, shape.tile_bytes());
    for (int lane = 0; lane < kTile && tile * kTile + lane < shape.outputs; ++lane) {
      const uint8_t* row = rows + (tile * kTile + lane) * shape.file_row_bytes();
      for (int b = 0; b < shape.inputs / Block::kInputs; ++b) place(blocks[b], lane, row + b * shape.info->file_bytes);
    }
  });
}

}  // namespace

const std::vector<FormatInfo>& formats() {
#define X(name, file_bytes, Block) {#name, Format::name, Block::kInputs, file_bytes, sizeof(Block)},
  static const std::vector<FormatInfo> all = {TOKENLEAP_FORMATS(X)};
#undef X
  return all;
}

MatrixShape::MatrixShape(const std::string& format_name, int outputs, int inputs)
    : info(nullptr), outputs(outputs), inputs(inputs) {
  for (const FormatInfo& candidate : formats()) {
    if (format_name == candidate.name) info = &candidate;
  }
  if (!info) throw std::invalid_argument("no kernel for the weight format " + format_name);
  constexpr int kMaxSize = 1 << 24;
  if (outputs < 1 || inputs < 1 || outputs > kMaxSize || inputs > kMaxSize || inputs % info->block_inputs) {
    throw std::invalid_argument("the shape does not fit the weight format " + format_name);
  }
}

void pack(Pool& pool, const MatrixShape& shape, const uint8_t* rows, uint8_t* packed) {
  switch (shape.info->format) {
#define X(name, file_bytes, Block) \
  case Format::name:               \
    return pack_as<Block>(pool, shape, rows, packed);
    TOKENLEAP_FORMATS(X)
#undef X
    case Format::kCount:
      break;
  }
}

}  // namespace tokenleap
