// Builds the kernel table from an instruction set's vocabulary. Each file in isa/ defines that vocabulary in an unnamed
// namespace and includes this file there, so that code built with one set's flags is never linked into another's.
// isa/portable.cpp states what each word means.

#include "vector_math.h"

#include "unpack.h"

#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

template <class Block>
constexpr FormatKernels format_kernels() {
  if constexpr (Block::kInputs == 1) {
    return {nullptr, multiply_floats<Block>, read_float_row<Block>, 0};
  } else {
    return {quantize_row<Block>, multiply_quantized<Block>, read_quantized_row<Block>, kStreamRows<Block>};
  }
}

constexpr Kernels make_table(const char* name) {
#define X(name, file_bytes, Block) format_kernels<Block>(),
  return {name, {TOKENLEAP_FORMATS(X)}, store_slot, attend, rms_norm, apply_rope, curve, delta_step, exp_sum, stream};
#undef X
}
