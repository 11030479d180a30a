// Reads the codes and scales of each quantised layout into vectors. Included through table.h.
//
// A group is 32 inputs by 16 outputs, read in 8 steps of 4 inputs. It is multiplied in one or two *parts*: a part is a
// run of steps that has one integer sum and one float scale. There are two if the halves have different weight scales
// (Q6_K), or if one sum would overflow the instruction set's `Dots` (8-bit weights on AVX2).

// How a group's integer sums become floats. `add_group` in matmul.h gives the formula for each.
enum class Scaling { kPlain, kFloatOffset, kWithBase, kTwoActivationScales, kTwoWeightScales };

constexpr int kNibbleOffset = 8;  // Q4_0's offset, which Scaling::kFloatOffset subtracts

constexpr bool kNarrowDots = kDot == Dot::kNarrow, kSignedDots = kDot == Dot::kSigned;

ALWAYS_INLINE Bytes nibble(const Line& line, int which) { return field(load(line), 4 * which, 0, 0x0f); }

template <class Codes>
struct Parts;

// 16-bit sums can take 8-bit weights only if each half's activations have their own scale: see `overflow_safe_peak`.
template <int Bits, bool Halved = kNarrowDots && Bits == 8>
struct Partition {
  static constexpr int kParts = Halved ? 2 : 1, kSteps = 8 / kParts;
  // The default; a Group replaces it where its format needs another.
  static constexpr Scaling kScaling = Halved ? Scaling::kTwoActivationScales : Scaling::kPlain;
  // Subtracted from each code in the integer sums. Nibbles cannot overflow them, so they save that addition.
  static constexpr int kOffset = Bits == 4 || (Bits == 8 && kSignedDots) ? 0 : 1 << (Bits - 1);
};

template <>
struct Parts<Codes4> : Partition<4> {
  static ALWAYS_INLINE Bytes codes(const Codes4& c, int step) { return nibble(c.low[step / 2], step % 2); }
};

template <>
struct Parts<Codes5> : Partition<5> {
  static ALWAYS_INLINE Bytes codes(const Codes5& c, int step) {
    return nibble(c.low[step / 2], step % 2) | field(load(c.high), step, 4, 0x10);
  }
};

template <>
struct Parts<Codes6> : Partition<6, true> {
  static ALWAYS_INLINE Bytes codes(const Codes6& c, int step) {
    return nibble(c.low[step / 2], step % 2) | field(load(c.high[step / 4]), 2 * (step % 4), 4, 0x30);
  }
};

template <>
struct Parts<Codes8> : Partition<8> {
  static ALWAYS_INLINE Bytes codes(const Codes8& c, int step) { return whole_bytes(c.whole[step]); }
};

template <class Codes>
struct TableParts : Partition<Codes::kBits> {
  struct Entries {
    uint8_t of[16];
  };
  static constexpr Entries kEntries = [] {
    Entries entries{};
    for (int i = 0; i < 16; ++i) entries.of[i] = uint8_t(Codes::kTable[i] + Partition<Codes::kBits>::kOffset);
    return entries;
  }();
  static ALWAYS_INLINE Bytes codes(const Codes& c, int step) {
    return look_up(kEntries.of, nibble(c.low[step / 2], step % 2));
  }
};
template <>
struct Parts<CodesIQ4> : TableParts<CodesIQ4> {};
template <>
struct Parts<CodesFP4> : TableParts<CodesFP4> {};

// One group of a block. weight = scale(part) * (code - kOffset), with two variants: Scaling::kFloatOffset also
// subtracts kNibbleOffset from the code, and Scaling::kWithBase adds base() to the weight.
template <class Block>
struct Group;

template <class Codes, class Scale>
struct Group<ScaledBlock<Codes, Scale>> : Parts<Codes> {
  static constexpr Scaling kScaling = std::is_same_v<Codes, Codes4> ? Scaling::kFloatOffset : Parts<Codes>::kScaling;
  const ScaledBlock<Codes, Scale>& block;
  int index;
  const Codes& packed() const { return block.codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale); }
};

template <>
struct Group<AffineBlock> : Parts<Codes4> {
  static constexpr Scaling kScaling = Scaling::kWithBase;
  const AffineBlock& block;
  int index;
  const Codes4& packed() const { return block.codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale); }
  ALWAYS_INLINE Floats base() const { return load(block.base); }
};

template <class Codes>
struct Group<SuperBlock<Codes>> : Parts<Codes> {
  static constexpr Scaling kScaling = Scaling::kWithBase;
  const SuperBlock<Codes>& block;
  int index;
  const Codes& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale) * load(block.groups[index].scale); }
  ALWAYS_INLINE Floats base() const {
    const Floats own = (splat(0.f) - load(block.base)) * load(block.groups[index].base);
    return Parts<Codes>::kOffset ? multiply_add(scale(0), splat(Parts<Codes>::kOffset), own) : own;
  }
};

template <>
struct Group<Q6SuperBlock> : Parts<Codes6> {
  static constexpr Scaling kScaling = Scaling::kTwoWeightScales;
  const Q6SuperBlock& block;
  int index;
  const Codes6& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int part) const { return load(block.scale) * load(block.groups[index].scale[part]); }
};

template <>
struct Group<IQ4SuperBlock> : Parts<CodesIQ4> {
  const IQ4SuperBlock& block;
  int index;
  const CodesIQ4& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale) * load(block.groups[index].scale); }
};

template <class Block>
ALWAYS_INLINE Group<Block> group_at(const void* tile, unsigned group) {
  constexpr unsigned kGroups = Block::kInputs / kGroup;
  return {{}, static_cast<const Block*>(tile)[group / kGroups], int(group % kGroups)};
}

// Dequantises one output's weights, for embedding lookups.
template <class Block>
void read_quantized_row(const void* tile, int lane, int inputs, float* out) {
  using G = Group<Block>;
  constexpr int kOffset = G::kScaling == Scaling::kFloatOffset ? kNibbleOffset : G::kOffset;
  for (int g = 0; g < inputs / kGroup; ++g, out += kGroup) {
    const G group = group_at<Block>(tile, g);
    float lanes[kTile] = {};
    if constexpr (G::kScaling == Scaling::kWithBase) store(lanes, group.base());
    for (int i = 0; i < kGroup; ++i) out[i] = lanes[lane];
    unrolled<G::kParts>([&](auto part) {
      store(lanes, group.scale(part));
      unrolled<G::kSteps>([&](auto s) {
        const int step = G::kSteps * part + s;
        Line line;
        store(line, G::codes(group.packed(), step));
        for (int i = 0; i < 4; ++i) {
          const int code = kSignedDots ? int8_t(line.bytes[lane][i]) : line.bytes[lane][i];
          out[4 * step + i] += lanes[lane] * float(code - kOffset);
        }
      });
    });
  }
}

template <class Block>
void read_float_row(const void* tile, int lane, int inputs, float* out) {
  for (int i = 0; i < inputs; ++i) {
    float lanes[kTile];
    store(lanes, load(static_cast<const Block*>(tile)[i].values));
    out[i] = lanes[lane];
  }
}
