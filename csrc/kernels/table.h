// Builds the kernel table from an instruction set's vector primitives. Each file in isa/ defines them in an unnamed
// namespace and includes this file there, so that code built with one set's flags is never linked into another's.
// isa/portable.cpp defines what each primitive computes.

#include "vector_math.h"

#include "unpack.h"

#include "activations.h"
#include "attention.h"
#include "encoder.h"
#include "matmul.h"
#include "rowwise.h"

template <class Block>
constexpr FormatKernels format_kernels() {
  if constexpr (Block::kInputs == 1) {
    return {nullptr, multiply_floats<Block>, read_float_row<Block>, 0, false};
  } else {
    return {quantize_row<Block>, multiply_quantized<Block>, read_quantized_row<Block>, kStreamRows<Block>, kTwoTiles};
  }
}

constexpr Kernels make_table(const char* name) {
#define X(name, file_bytes, Block) format_kernels<Block>(),
  return {name,       {TOKENLEAP_FORMATS(X)}, store_slot, attend, rms_norm, apply_rope, activate, delta_step, exp_sum,
          read_memory, layer_norm, attend_uncached};
#undef X
}
