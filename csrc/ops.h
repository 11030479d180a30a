// The operations that a plan is made of. Integer arguments named after values are register numbers, and an output is
// never one of the inputs. Each checks its shapes when it runs, so no plan can reach outside a buffer.
#pragma once

#include "frame.h"
#include "matrix.h"

namespace tokenleap::ops {

// Several matrices of one format applied to the same rows, which are quantised once.
void linear(Frame&, int x, const std::vector<Matrix>& matrices, const std::vector<int>& outs);
void embed(Frame&, Matrix table, int ids, int out);

// Writes the pass's keys and values to the pending slots of each segment's cache.
void cache_write(Frame&, int k, int v, int layer);
// Each row attends to the committed slots, its ancestors and itself.
void attend(Frame&, int q, int layer, float scale, int out);

// Normalises each run of the weight's width.
void rms_norm(Frame&, int x, int weight, float epsilon, int out);
// The cosines, then the sines, of position x frequency, each times `gain`.
void angles(Frame&, int positions, int frequencies, float gain, int out);
void rotate(Frame&, int x, int angles, int head_dim, int out);
// `b` may be a single row.
void add(Frame&, int a, int b, int out);
void silu_gate(Frame&, int gate, int up, int out);
void gather(Frame&, int x, int ids, int out);

}  // namespace tokenleap::ops
