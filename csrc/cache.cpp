#include "cache.h"

#include <cstring>
#include <stdexcept>

namespace tokenleap {

CacheShape::CacheShape(int heads, int head_dim, int slots) : heads(heads), head_dim(head_dim) {
  if (heads < 1 || heads > 4096 || head_dim < 1 || head_dim > 4096 || slots < 1 || slots > 1 << 26) {
    throw std::invalid_argument("cache dimensions out of range");
  }
  dim = (head_dim + kTile - 1) / kTile * kTile;
  pages = (slots + kPage - 1) / kPage;
}

void Cache::keep(int length, const std::vector<int>& path) {
  std::vector<std::pair<int, int>> moves;
  for (int i = 0; i < int(path.size()); ++i) {
    if (length < 0 || length > 1 << 26 || path[i] < i || path[i] > 1 << 26)
      throw std::invalid_argument("bad cache slot");
    if (path[i] != i) moves.emplace_back(length + path[i], length + i);
  }
  if (moves.empty()) return;
  for (const CacheLayer& layer : layers) {
    for (int h = 0; h < layer.shape.heads; ++h) {
      const HeadCache head = layer.head(h);
      for (auto [from, to] : moves) {
        const SlotData source = slot_data(head, from), target = slot_data(head, to);
        for (int d = 0; d < head.dim; ++d) target.key[d * kTile] = source.key[d * kTile];
        std::memmove(target.value, source.value, head.dim * sizeof(Half));
      }
    }
  }
}

}  // namespace tokenleap
