#include <algorithm>
#include <climits>
#include <cmath>

#include "../ops.h"

namespace tokenleap::ops {
namespace {

// The layer's shape, once it is known that all segments share it and account for `rows` rows.
const AttentionShape& checked_shape(const Frame& frame, int layer, int rows) {
  frame.check_rows(rows);
  const AttentionShape& shape = frame.segments[0].cache->layer<AttentionLayer>(layer).shape;
  for (const Segment& segment : frame.segments) {
    const AttentionShape& own = segment.cache->layer<AttentionLayer>(layer).shape;
    require(own.heads == shape.heads && own.head_dim == shape.head_dim, "attention: caches differ in shape");
  }
  return shape;
}

// What one row attends to: a Query's fields, with `branch` as an index into a list that all rows share.
struct VisibleSlots {
  int first;
  int dense;
  int branch;
  int branch_length;
  int end;
};

void add_visible_slots(const Segment& segment, const AttentionMask& mask, std::vector<VisibleSlots>& views,
                       std::vector<int>& branches) {
  const int nodes = int(segment.parents.size());
  require(!mask.causal || segment.rows <= nodes, "attention: more rows than nodes");
  int trunk = 0;  // the leading nodes form a chain, so their slots are their positions
  while (trunk < nodes && segment.parents[trunk] == trunk - 1) ++trunk;
  for (int node = nodes - segment.rows; node < nodes; ++node) {
    const int last = mask.causal ? node : nodes - 1, start = int(branches.size());
    int at = last;
    for (; at >= trunk; at = segment.parents[at]) branches.push_back(segment.length + at);
    std::reverse(branches.begin() + start, branches.end());
    VisibleSlots view{segment.first, segment.length + at + 1, start, int(branches.size()) - start,
                      segment.length + last + 1};

    const int position = mask.causal ? view.dense + view.branch_length - 1 : segment.length + node;
    if (mask.window)
      view.first = std::max(view.first, (mask.from_anchor ? segment.length : position + 1) - mask.window);
    require(view.first < view.dense + view.branch_length, "attention: a row sees nothing");
    if (const int passed = view.first - view.dense; passed > 0) {  // the window starts inside the branch
      view.branch += passed, view.branch_length -= passed, view.dense = view.first;
    }
    views.push_back(view);
  }
}

// Consecutive queries of one KV head. Query i is query head i % group of that KV head, in row i / group.
struct Task {
  HeadCache cache;
  int head;
  int first;
  int count;
};

}  // namespace

void write_kv(Frame& frame, int k_register, int v_register, int layer) {
  const Register &k = frame[k_register], &v = frame[v_register];
  const AttentionShape& shape = checked_shape(frame, layer, k.rows);
  require(k.width == shape.heads * shape.head_dim && v.width == k.width && v.rows == k.rows, "write_kv: bad shape");
  for (const Segment& segment : frame.segments) {
    require(segment.rows <= int(segment.parents.size()), "write_kv: more rows than nodes");
    const int end = segment.length + int(segment.parents.size());
    segment.cache->layer<AttentionLayer>(layer).check_slots(end - segment.rows, end);
  }
  frame.for_rows(shape.heads, std::min(k.rows, kPage) * shape.dim * kGroup, [&](int head) {  // strided writes are slow
    const int column = head * shape.head_dim;
    int row = 0;
    for (const Segment& segment : frame.segments) {
      const HeadCache cache = segment.cache->layer<AttentionLayer>(layer).head(head);
      const int end = segment.length + int(segment.parents.size());
      for (int slot = end - segment.rows; slot < end; ++slot, ++row) {
        frame.executor.kernels.store(cache, slot, k.row(row) + column, v.row(row) + column, shape.head_dim);
      }
    }
  });
}

void attention(Frame& frame, int q_register, int layer, float scale, float cap, AttentionMask mask, int sinks_register,
               int out_register) {
  const Register& q = frame[q_register];
  const AttentionShape& shape = checked_shape(frame, layer, q.rows);
  const int group = q.width / (shape.heads * shape.head_dim);
  require(group > 0 && q.width == group * shape.heads * shape.head_dim, "attention: bad shape");
  const Register* sinks = sinks_register < 0 ? nullptr : &frame[sinks_register];
  require(mask.window >= 0 && (!sinks || (sinks->rows == 1 && sinks->width == group * shape.heads)),
          "attention: bad sinks or window");
  const Register& out = frame[out_register].resize(q.rows, q.width);
  Executor& executor = frame.executor;

  std::vector<VisibleSlots> views;
  std::vector<int> branches;
  std::vector<Task> tasks;
  // Large tasks read the cache least often; smaller ones keep every thread busy.
  const int per_task = std::clamp(q.rows * group * shape.heads / (2 * executor.pool.threads()) / 4 * 4, 4, kMaxQueries);
  int max_span = 0;
  for (const Segment& segment : frame.segments) {
    const int first = int(views.size()) * group, end = first + segment.rows * group;
    add_visible_slots(segment, mask, views, branches);
    const int written = segment.length + int(segment.parents.size());
    int earliest = written;
    for (int row = first / group; row < end / group; ++row) earliest = std::min(earliest, views[row].first);
    segment.cache->layer<AttentionLayer>(layer).check_slots(earliest, written);
    max_span = std::max(max_span, written - earliest + kPage);
    for (int head = 0; head < shape.heads; ++head) {
      const HeadCache cache = segment.cache->layer<AttentionLayer>(layer).head(head);
      for (int i = first; i < end; i += per_task) tasks.push_back({cache, head, i, std::min(per_task, end - i)});
    }
  }

  // The extra tile puts the rows of scores in different cache sets.
  const size_t stride = (max_span + kPage - 1) / kPage * kPage + kTile,
               scratch_floats = per_task * (stride + shape.dim);
  for (Buffer& scratch : executor.scratch) scratch.reserve<float>(scratch_floats);
  executor.pool.run(int(tasks.size()), [&](int index, int thread) {
    const Task& task = tasks[index];
    Query queries[kMaxQueries];
    int begin = INT_MAX, end = 0;
    for (int i = 0; i < task.count; ++i) {
      const int row = (task.first + i) / group, head = task.head * group + (task.first + i) % group;
      const VisibleSlots& view = views[row];
      queries[i] = {q.row(row) + head * shape.head_dim,
                    out.row(row) + head * shape.head_dim,
                    view.first,
                    view.dense,
                    branches.data() + view.branch,
                    view.branch_length,
                    sinks ? sinks->data[head] : -INFINITY};
      begin = std::min(begin, view.first / kPage * kPage);
      end = std::max(end, view.end);
    }
    float* scratch = executor.scratch[thread].reserve<float>(scratch_floats);
    executor.kernels.attend({task.cache, shape.head_dim, scale, cap, queries, task.count, begin, end, scratch, stride,
                             scratch + per_task * stride});
  });
}

}  // namespace tokenleap::ops
