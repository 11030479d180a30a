// The arithmetic, as one table of functions for each instruction set. Kernels run on the calling thread.
//
// Every kernel gives a row the same bits whatever rows it is given with: see "Why it is exact" in docs/architecture.md.
#pragma once

#include "layouts.h"

namespace tokenleap {

enum class Format {
#define X(name, file_bytes, Block) name,
  TOKENLEAP_FORMATS(X)
#undef X
      kCount
};

constexpr int kMaxPanelRows = 32;  // in one product; their activations should stay in L2
constexpr int kMaxQueries = 16;    // in one attention call
// Some cores read memory faster when they interleave several sequential reads (streams), and others slower. This is the
// maximum number of streams.
constexpr int kStreams = 4;

// Tiles of a matrix times a panel of rows.
struct TileProduct {
  const void* tiles[kStreams];
  float* outs[kStreams];  // for each tile, kTile values per row
  int streams;            // how many tiles: 1, unless `stream_rows` or `two_tiles` allows more
  int inputs;
  int rows;
  const QuantizedGroup* activations;  // [group][row], for quantised formats
  const float* x;                     // for float formats
  size_t x_stride;
  size_t out_stride;
};

struct FormatKernels {
  // Writes one row's groups, `stride` groups apart. Null for float formats.
  void (*quantize_row)(const float* x, int inputs, QuantizedGroup* out, int stride);
  void (*multiply)(const TileProduct&);
  void (*read_row)(const void* tile, int lane, int inputs, float* out);  // dequantises one output's weights
  int stream_rows;  // the maximum row count that `multiply` takes several tiles for
  bool two_tiles;   // whether it takes two tiles for any row count
};

// A query attends to the slots [first, dense), where slot and position are equal, and then to the slots in `branch`
// (its path through a draft tree), which hold the positions dense, dense + 1, ...
struct Query {
  const float* q;
  float* out;
  int first;
  int dense;
  const int* branch;
  int branch_length;
  float sink;  // a further logit with no value; -inf for none
};

// A query's softmax: its largest score, and the sum of exp(score - peak).
struct Normaliser {
  float peak;
  float total;
};

// Up to kMaxQueries queries against one head, whose visible slots all lie in [begin, end).
struct Attention {
  HeadCache cache;
  int head_dim;
  float scale;
  float cap;  // scores become cap * tanh(score / cap), unless it is 0
  const Query* queries;
  int count;
  int begin;  // a multiple of kPage
  int end;
  float* scores;  // scratch: [count][scores_stride], with room for whole pages
  size_t scores_stride;
  float* sums;              // scratch: [count][cache.dim]
  Normaliser* normalisers;  // a result: [count]
  int next_end;             // the slots from `end` up to here are read next, if it is larger
};

// One token of the gated delta rule, on sixteen columns of one head's state:
//   to = decay * from + outer(key, beta * (value - key . (decay * from)));  out = query . to
struct DeltaStep {
  const float* from;  // [key_dim][kTile]
  float* to;          // may be `from`
  int key_dim;        // a multiple of 4
  const float* key;
  const float* value;  // kTile values
  float decay;
  float beta;
  const float* query;  // null if only the state is wanted
  float* out;          // kTile values
};

enum class ActivationKind { kSilu, kGelu, kSigmoid, kTanh };

struct Kernels {
  const char* name;
  FormatKernels formats[int(Format::kCount)];
  void (*store)(const HeadCache&, int slot, const float* key, const float* value, int head_dim);
  void (*attend)(const Attention&);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int n, float* out);
  void (*apply_rope)(const float* x, const float* cos_sin, int pairs, int head_dim, int heads, float* out);
  void (*activate)(ActivationKind, const float* x, const float* times, int n, float* out);  // `times` may be null
  void (*delta_step)(const DeltaStep&);
  float (*exp_sum)(const float* x, int n, float shift, float scale);  // the sum of exp((x - shift) * scale)
  // For measuring bandwidth: reads n values from each of kStreams places that are `apart`, prefetching if `fetch`.
  float (*read_memory)(const float* x, size_t n, size_t apart, bool fetch);
};

}  // namespace tokenleap
