// Reads the codes and scales of each quantised layout into vectors. Included through table.h.
//
// A group is multiplied in one or two *parts*. A part is an integer sum over some steps with one float scale, short
// enough to fit the instruction set's `Dots` once the codes' offset is taken off.

constexpr bool kNarrowDots = kDot == Dot::kNarrow, kSignedDots = kDot == Dot::kSigned;

ALWAYS_INLINE Bytes nibble(const Line& line, int which) { return field(load(line), 4 * which, 0, 0x0f); }

template <class Codes>
struct Parts;

// Sums of 16 bits hold whole bytes only if each part's activations have a scale of their own, from `byte_peak`.
template <int Bits, bool Halved = kNarrowDots && Bits == 8>
struct Cut {
  static constexpr int kParts = Halved ? 2 : 1, kSteps = 8 / kParts;
  static constexpr bool kOwnScales = Halved && Bits == 8;
  // What is taken off each code in the integer sums. Nibbles fit as they are, which saves an addition.
  static constexpr int kOffset = Bits == 4 || (Bits == 8 && kSignedDots) ? 0 : 1 << (Bits - 1);
  static constexpr int kLateOffset = 0;  // what is taken off afterwards, in floats
};

template <>
struct Parts<Codes4> : Cut<4> {
  static ALWAYS_INLINE Bytes codes(const Codes4& c, int step) { return nibble(c.low[step / 2], step % 2); }
};

template <>
struct Parts<Codes5> : Cut<5> {
  static ALWAYS_INLINE Bytes codes(const Codes5& c, int step) {
    return nibble(c.low[step / 2], step % 2) | field(load(c.high), step, 4, 0x10);
  }
};

template <>
struct Parts<Codes6> : Cut<6, true> {
  static ALWAYS_INLINE Bytes codes(const Codes6& c, int step) {
    return nibble(c.low[step / 2], step % 2) | field(load(c.high[step / 4]), 2 * (step % 4), 4, 0x30);
  }
};

template <>
struct Parts<Codes8> : Cut<8> {
  static ALWAYS_INLINE Bytes codes(const Codes8& c, int step) { return whole_bytes(c.whole[step]); }
};

template <class Codes>
struct TableParts : Cut<Codes::kBits> {
  struct Entries {
    uint8_t of[16];
  };
  static constexpr Entries kEntries = [] {
    Entries entries{};
    for (int i = 0; i < 16; ++i) entries.of[i] = uint8_t(Codes::kTable[i] + Cut<Codes::kBits>::kOffset);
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

// weight = scale(part) * (code - kOffset - kLateOffset) + base()
template <class Block>
struct Group;

template <class Codes, class Scale>
struct Group<ScaledBlock<Codes, Scale>> : Parts<Codes> {
  static constexpr bool kHasBase = false;
  static constexpr int kLateOffset = std::is_same_v<Codes, Codes4> ? 8 : 0;
  const ScaledBlock<Codes, Scale>& block;
  int index;
  const Codes& packed() const { return block.codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale); }
};

template <>
struct Group<ShiftedBlock> : Parts<Codes4> {
  static constexpr bool kHasBase = true;
  const ShiftedBlock& block;
  int index;
  const Codes4& packed() const { return block.codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale); }
  ALWAYS_INLINE Floats base() const { return load(block.base); }
};

template <class Codes>
struct Group<NestedBlock<Codes>> : Parts<Codes> {
  static constexpr bool kHasBase = true;
  const NestedBlock<Codes>& block;
  int index;
  const Codes& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale) * load(block.groups[index].scale); }
  ALWAYS_INLINE Floats base() const {
    const Floats own = (splat(0.f) - load(block.base)) * load(block.groups[index].base);
    return Parts<Codes>::kOffset ? multiply_add(scale(0), splat(Parts<Codes>::kOffset), own) : own;
  }
};

template <>
struct Group<HalvedBlock> : Parts<Codes6> {
  static constexpr bool kHasBase = false;
  const HalvedBlock& block;
  int index;
  const Codes6& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int part) const { return load(block.scale) * load(block.groups[index].scale[part]); }
};

template <>
struct Group<TabledBlock> : Parts<CodesIQ4> {
  static constexpr bool kHasBase = false;
  const TabledBlock& block;
  int index;
  const CodesIQ4& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale) * load(block.groups[index].scale); }
};

template <class Block>
ALWAYS_INLINE Group<Block> group_at(const void* tile, unsigned group) {
  constexpr unsigned kGroups = Block::kInputs / kGroup;
  return {{}, static_cast<const Block*>(tile)[group / kGroups], int(group % kGroups)};
}

template <class Block>
void read_quantized_row(const void* tile, int lane, int inputs, float* out) {
  using G = Group<Block>;
  for (int g = 0; g < inputs / kGroup; ++g, out += kGroup) {
    const G group = group_at<Block>(tile, g);
    float lanes[kTile] = {};
    if constexpr (G::kHasBase) store(lanes, group.base());
    for (int i = 0; i < kGroup; ++i) out[i] = lanes[lane];
    unrolled<G::kParts>([&](auto part) {
      store(lanes, group.scale(part));
      unrolled<G::kSteps>([&](auto s) {
        const int step = G::kSteps * part + s;
        Line line;
        store(line, G::codes(group.packed(), step));
        for (int i = 0; i < 4; ++i) {
          const int code = kSignedDots ? int8_t(line.bytes[lane][i]) : line.bytes[lane][i];
          out[4 * step + i] += lanes[lane] * float(code - G::kOffset - G::kLateOffset);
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
