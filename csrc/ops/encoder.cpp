// The operations that encoders need and decoders do not.
#include <algorithm>

#include "../ops.h"

namespace tokenleap::ops {

void layer_norm(Frame& frame, int x_register, int plus_register, int weight_register, int bias_register, float epsilon,
                int out_register) {
  const Register &x = frame[x_register], &weight = frame[weight_register], &bias = frame[bias_register];
  const Register* plus = plus_register < 0 ? nullptr : &frame[plus_register];
  require(weight.rows == 1 && bias.rows == 1 && weight.width == x.width && bias.width == x.width &&
              (!plus || (plus->rows == x.rows && plus->width == x.width)),
          "layer_norm: bad shape");
  const Register& out = frame[out_register].resize(x.rows, x.width);
  frame.for_rows(x.rows, x.width, [&](int row) {
    frame.executor.kernels.layer_norm(x.row(row), plus ? plus->row(row) : nullptr, weight.data, bias.data, epsilon,
                                      x.width, out.row(row));
  });
}

void uncached_attention(Frame& frame, int q_register, int k_register, int v_register, int lengths_register,
                        int head_dim, float scale, int window, bool causal, int out_register) {
  const Register &q = frame[q_register], &k = frame[k_register], &v = frame[v_register];
  require(head_dim > 0 && k.width > 0 && k.width % head_dim == 0 && q.width % k.width == 0 && v.width == k.width &&
              k.rows == q.rows && v.rows == q.rows && window >= 0,
          "uncached_attention: bad shape");
  const int heads = q.width / head_dim, group = q.width / k.width;

  // A task is some queries of one head. Those of a head are neighbours, so its keys stay in the processor's cache.
  struct Task {
    int start, length, head, first;
  };
  std::vector<Task> tasks;
  int start = 0;
  for (int length : frame[lengths_register].ids) {
    require(length >= 0 && length <= q.rows - start, "uncached_attention: the lengths do not add up to the rows");
    for (int head = 0; head < heads; ++head) {
      for (int first = 0; first < length; first += UncachedAttention::kQueries) {
        tasks.push_back({start, length, head, first});
      }
    }
    start += length;
  }
  require(start == q.rows, "uncached_attention: the lengths do not add up to the rows");

  const Register& out = frame[out_register].resize(q.rows, q.width);
  Executor& executor = frame.executor;
  std::vector<float*> scratch;
  for (Buffer& each : executor.scratch) scratch.push_back(each.reserve<float>(UncachedAttention::room(head_dim)));
  const int before = window ? std::min(window - 1, q.rows) : q.rows;
  executor.pool.run(int(tasks.size()), [&](int index, int thread) {
    const Task& task = tasks[index];
    const int column = task.head * head_dim, kv_column = task.head / group * head_dim;
    UncachedAttention a;
    a.q = q.row(task.start) + column, a.out = out.row(task.start) + column, a.q_stride = q.stride;
    a.k = k.row(task.start) + kv_column, a.v = v.row(task.start) + kv_column, a.kv_stride = k.stride;
    a.length = task.length, a.head_dim = head_dim, a.scale = scale;
    a.before = before, a.after = causal ? 0 : before, a.scratch = scratch[thread];
    executor.kernels.attend_uncached(a, task.first, std::min(task.first + UncachedAttention::kQueries, task.length));
  });
}

}  // namespace tokenleap::ops
