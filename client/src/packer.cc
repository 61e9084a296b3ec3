#include "client/src/packer.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace commpool::client {
namespace {

bool LiveTogether(const PackItem& a, const PackItem& b) {
  for (const Lifetime& x : a.lifetimes) {
    for (const Lifetime& y : b.lifetimes) {
      if (x.begin < y.end && y.begin < x.end) return true;
    }
  }
  return false;
}

}  // namespace

// Largest first, each at the lowest offset that is free for its whole life.
Packing Pack(std::span<const PackItem> items) {
  std::vector<std::size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](std::size_t a, std::size_t b) { return items[a].size > items[b].size; });

  Packing packing{.offsets = std::vector<Bytes>(items.size())};
  std::vector<std::pair<Bytes, Bytes>> taken;
  for (std::size_t placed = 0; placed < order.size(); ++placed) {
    const PackItem& item = items[order[placed]];
    taken.clear();
    for (const std::size_t other : std::span(order).first(placed)) {
      if (!LiveTogether(item, items[other])) continue;
      taken.emplace_back(packing.offsets[other], packing.offsets[other] + items[other].size);
    }
    std::sort(taken.begin(), taken.end());
    Bytes offset = 0;
    for (const auto& [low, high] : taken) {
      if (low >= offset + item.size) break;
      offset = std::max(offset, high);
    }
    packing.offsets[order[placed]] = offset;
    packing.extent = std::max(packing.extent, offset + item.size);
  }
  return packing;
}

}  // namespace commpool::client
