// Operations in which a node continues from its parent. Prefill, trees and replay all take the same steps.
#include <algorithm>
#include <cmath>

#include "../elementary.h"
#include "../ops.h"

namespace tokenleap::ops {
namespace {

// The first node of the segment that is in this pass.
int first_node(const Segment& segment, int max_pending) {
  const int nodes = int(segment.parents.size());
  require(segment.rows <= nodes && nodes <= max_pending, "recurrent: the cache is full");
  return nodes - segment.rows;
}

// Which scratch state each node writes. A last child takes over its parent's, so a chain needs only one.
std::vector<int> assign_states(const std::vector<int>& parents) {
  std::vector<int> last_child(parents.size()), states(parents.size());
  for (size_t node = 0; node < parents.size(); ++node) {
    if (parents[node] >= 0) last_child[parents[node]] = int(node);
  }
  for (int node = 0, used = 0; node < int(parents.size()); ++node) {
    states[node] = parents[node] >= 0 && last_child[parents[node]] == node ? states[parents[node]] : used++;
  }
  return states;
}

}  // namespace

void parent_rows(Frame& frame, int x_register, int out_register) {
  const Register& x = frame[x_register];
  frame.check_rows(x.rows);
  const Register& out = frame[out_register].resize(x.rows, x.width);
  int base = 0;
  for (const Segment& segment : frame.segments) {
    const int first = first_node(segment, 1 << 24);
    for (int row = 0; row < segment.rows; ++row) {
      const int parent = segment.parents[first + row] - first;
      if (parent < 0) {
        std::fill_n(out.row(base + row), x.width, 0.f);
      } else {
        std::copy_n(x.row(base + parent), x.width, out.row(base + row));
      }
    }
    base += segment.rows;
  }
}

void convolve(Frame& frame, int x_register, int weight_register, int layer, int out_register) {
  const Register &x = frame[x_register], &weight = frame[weight_register];
  frame.check_rows(x.rows);
  const Register& out = frame[out_register].resize(x.rows, x.width);
  int base = 0;
  for (const Segment& segment : frame.segments) {
    const HistoryLayer& history = segment.cache->layer<HistoryLayer>(layer);
    const int taps = history.shape.kept + 1, first = first_node(segment, history.shape.max_pending);
    require(history.shape.width == x.width && weight.rows == 1 && weight.width == taps * x.width,
            "convolve: bad shape");
    for (int row = 0; row < segment.rows; ++row) std::copy_n(x.row(base + row), x.width, history.row(first + row));
    frame.for_rows(segment.rows, taps * x.width, [&](int row) {
      float* sum = out.row(base + row);
      std::fill_n(sum, x.width, 0.f);
      for (int tap = taps - 1, node = first + row; tap >= 0;
           --tap, node = node < 0 ? node - 1 : segment.parents[node]) {
        const float *input = history.row(node), *factors = weight.data + tap * x.width;
        for (int i = 0; i < x.width; ++i) sum[i] += factors[i] * input[i];
      }
    });
    base += segment.rows;
  }
}

void delta_rule(Frame& frame, int q_register, int k_register, int v_register, int decay_register, int beta_register,
                int layer, bool tiled, int out_register) {
  const Register &q = frame[q_register], &k = frame[k_register], &v = frame[v_register];
  const Register &log_decay = frame[decay_register], &beta = frame[beta_register];
  frame.check_rows(q.rows);
  const Register& out = frame[out_register].resize(q.rows, v.width);
  Executor& executor = frame.executor;
  int base = 0;
  for (const Segment& segment : frame.segments) {
    const DeltaLayer& cache = segment.cache->layer<DeltaLayer>(layer);
    const DeltaShape& shape = cache.shape;
    const int key_heads = q.width / shape.key_dim, first = first_node(segment, shape.max_pending),
              deferred = cache.deferred();
    require(key_heads > 0 && q.width == key_heads * shape.key_dim && k.width == q.width &&
                shape.heads % key_heads == 0 && v.width == shape.heads * shape.value_dim &&
                log_decay.width == shape.heads && beta.width == shape.heads && k.rows == q.rows && v.rows == q.rows &&
                log_decay.rows == q.rows && beta.rows == q.rows,
            "delta_rule: bad shape");
    const std::vector<int> states = assign_states(segment.parents);
    const size_t strip = size_t(shape.key_dim) * kTile, scratch_floats = strip * (states.size() + 1);
    for (Buffer& scratch : executor.scratch) scratch.reserve<float>(scratch_floats);

    executor.pool.run(shape.heads, [&](int head, int thread) {
      const int key_column = (tiled ? head % key_heads : head / (shape.heads / key_heads)) * shape.key_dim;
      const auto step = [&](int node, int column, const float* from, float* to, const float* query, float* result) {
        const DeltaLayer::Entry entry = cache.entry(node, head);
        executor.kernels.delta_step(
            {from, to, shape.key_dim, entry.key, entry.value + column, entry.gates[0], entry.gates[1], query, result});
      };
      // Apply the nodes that were committed after the last pass, now that the state has to be read anyway.
      for (int column = 0; column < shape.value_dim; column += kTile) {
        float* state = cache.state(head, column);
        for (int node = 0; node < deferred; ++node) step(node, column, state, state, nullptr, nullptr);
      }
      for (int row = 0; row < segment.rows; ++row) {
        const DeltaLayer::Entry entry = cache.entry(first + row, head);
        std::copy_n(k.row(base + row) + key_column, shape.key_dim, entry.key);
        std::copy_n(v.row(base + row) + head * shape.value_dim, shape.value_dim, entry.value);
        entry.gates[0] = float(elementary::exp(log_decay.row(base + row)[head]));
        entry.gates[1] = beta.row(base + row)[head];
      }
      float* scratch = executor.scratch[thread].reserve<float>(scratch_floats);
      for (int column = 0; column < shape.value_dim; column += kTile) {
        for (int node = 0; node < int(states.size()); ++node) {
          const int parent = segment.parents[node], row = base + node - first;
          step(node, column, parent < 0 ? cache.state(head, column) : scratch + states[parent] * strip,
               scratch + states[node] * strip, node < first ? nullptr : q.row(row) + key_column,
               node < first ? nullptr : out.row(row) + head * shape.value_dim + column);
        }
      }
    });
    cache.set_deferred(0);
    base += segment.rows;
  }
}

}  // namespace tokenleap::ops
