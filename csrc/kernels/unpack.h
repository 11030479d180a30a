// Reads the codes and scales of each quantised layout into vectors. Included through table.h.
//
// A group is multiplied in one or two *parts*. A part is an integer sum over some steps with one float scale, short
// enough to fit the instruction set's `Dots` once the codes' offset is taken off.

constexpr bool kNarrowDots = kDot == Dot::kNarrow, kSignedDots = kDot == Dot::kSigned;

ALWAYS_INLINE Bytes nibble(const Line& line, int which) { return field(load(line), 4 * which, 0, 0x0f); }

template <class Codes>
struct Parts;

struct WholeGroup {
  static constexpr int kParts = 1, kSteps = 8;
  static constexpr int first_step(int) { return 0; }
  static constexpr float weight(int) { return 1.f; }
};

template <>
struct Parts<Codes4> : WholeGroup {
  static constexpr int offset(int) { return 8; }
  static ALWAYS_INLINE Bytes codes(const Codes4& c, int, int step) { return nibble(c.low[step / 2], step % 2); }
};

template <>
struct Parts<Codes5> : WholeGroup {
  static constexpr int offset(int) { return 16; }
  static ALWAYS_INLINE Bytes codes(const Codes5& c, int, int step) {
    return nibble(c.low[step / 2], step % 2) | field(load(c.high), step, 4, 0x10);
  }
};

template <>
struct Parts<Codes6> : WholeGroup {
  static constexpr int kParts = 2, kSteps = 4;
  static constexpr int first_step(int part) { return 4 * part; }
  static constexpr int offset(int) { return 32; }
  static ALWAYS_INLINE Bytes codes(const Codes6& c, int part, int step) {
    return nibble(c.low[step / 2], step % 2) | field(load(c.high[part]), 2 * (step % 4), 4, 0x30);
  }
};

// Where sums are 16 bits wide, whole bytes would overflow them: the low and high nibbles are a part each.
template <>
struct Parts<Codes8> : WholeGroup {
  static constexpr int kParts = kNarrowDots ? 2 : 1;
  static constexpr float weight(int part) { return part ? 16.f : 1.f; }
  static constexpr int offset(int part) { return kNarrowDots ? 8 * part : kSignedDots ? 0 : 128; }
  static ALWAYS_INLINE Bytes codes(const Codes8& c, int part, int step) {
    return kNarrowDots ? nibble(c.whole[step], part) : whole_bytes(c.whole[step]);
  }
};

// A table's entries are offset to be unsigned, and split like whole bytes, if the set needs that.
template <class Codes>
struct TableParts : WholeGroup {
  static constexpr int kParts = kNarrowDots && Codes::kBits == 8 ? 2 : 1;
  static constexpr int kOffset = kSignedDots ? 0 : 1 << (Codes::kBits - 1);
  static constexpr float weight(int part) { return part ? 16.f : 1.f; }
  static constexpr int offset(int part) { return kParts == 2 ? 8 * part : kOffset; }
  struct Entries {
    uint8_t of[kParts][16];
  };
  static constexpr Entries kEntries = [] {
    Entries entries{};
    for (int i = 0; i < 16 * kParts; ++i) {
      const int entry = Codes::kTable[i % 16] + kOffset;
      entries.of[i / 16][i % 16] = uint8_t(kParts == 2 ? entry >> i / 16 * 4 & 15 : entry);
    }
    return entries;
  }();
  static ALWAYS_INLINE Bytes codes(const Codes& c, int part, int step) {
    return look_up(kEntries.of[part], nibble(c.low[step / 2], step % 2));
  }
};
template <>
struct Parts<CodesIQ4> : TableParts<CodesIQ4> {};
template <>
struct Parts<CodesFP4> : TableParts<CodesFP4> {};

// weight = scale(part) * (code - offset(part)), summed over the parts, + base()
template <class Block>
struct Group;

template <class Codes, class Scale>
struct Group<ScaledBlock<Codes, Scale>> : Parts<Codes> {
  static constexpr bool kHasBase = false;
  const ScaledBlock<Codes, Scale>& block;
  int index;
  const Codes& packed() const { return block.codes; }
  ALWAYS_INLINE Floats scale(int part) const { return load(block.scale) * splat(Parts<Codes>::weight(part)); }
};

template <>
struct Group<ShiftedBlock> : Parts<Codes4> {
  static constexpr bool kHasBase = true;
  const ShiftedBlock& block;
  int index;
  const Codes4& packed() const { return block.codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale); }
  ALWAYS_INLINE Floats base() const { return multiply_add(scale(0), splat(offset(0)), load(block.base)); }
};

template <class Codes>
struct Group<NestedBlock<Codes>> : Parts<Codes> {
  static constexpr bool kHasBase = true;
  const NestedBlock<Codes>& block;
  int index;
  const Codes& packed() const { return block.groups[index].codes; }
  ALWAYS_INLINE Floats scale(int) const { return load(block.scale) * load(block.groups[index].scale); }
  ALWAYS_INLINE Floats base() const {
    return scale(0) * splat(Parts<Codes>::offset(0)) - load(block.base) * load(block.groups[index].base);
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
  ALWAYS_INLINE Floats scale(int part) const {
    return load(block.scale) * load(block.groups[index].scale) * splat(weight(part));
  }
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
        const int step = G::first_step(part) + s;
        Line line;
        store(line, G::codes(group.packed(), part, step));
        for (int i = 0; i < 4; ++i) {
          const int code = kSignedDots ? int8_t(line.bytes[lane][i]) : line.bytes[lane][i];
          out[4 * step + i] += lanes[lane] * float(code - G::offset(part));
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
