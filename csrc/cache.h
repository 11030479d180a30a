// One sequence's keys and values, in memory that the caller owns. The layout is in layouts.h.
#pragma once

#include <vector>

#include "layouts.h"

namespace tokenleap {

struct CacheShape {
  CacheShape(int heads, int head_dim, int slots);

  size_t head_elements() const { return size_t(2) * kPage * dim; }
  size_t bytes() const { return head_elements() * heads * pages * sizeof(Half); }

  int heads;
  int head_dim;
  int dim;
  int pages;
};

struct CacheLayer {
  HeadCache head(int index) const {
    return {data + index * shape.head_elements(), shape.heads * shape.head_elements(), shape.pages, shape.dim};
  }

  CacheShape shape;
  Half* data;
};

struct Cache {
  // Makes the pending nodes of `path`, which ascend, the slots from `length` on.
  void keep(int length, const std::vector<int>& path);

  std::vector<CacheLayer> layers;
};

}  // namespace tokenleap
