#include "client/src/plan/packer/first_fit.h"

#include <algorithm>
#include <tuple>

namespace commpool::client::packer {
namespace {

constexpr std::size_t kMostOverlapsPerSpan = 40;  // On average.
constexpr std::uint64_t kAttemptsPerRun = 24;
constexpr std::int64_t kMostBlame = 512;  // As if the block were four times its size.

}  // namespace

std::unique_ptr<FirstFit> FirstFit::Make(const Subproblem& subproblem, Work& work) {
  std::vector<std::tuple<std::uint32_t, std::uint32_t, std::uint32_t>> spans;
  for (std::uint32_t i = 0; i < subproblem.blocks.size(); ++i) {
    for (const Span& span : subproblem.blocks[i].spans) spans.emplace_back(span.begin, span.end, i);
  }
  std::ranges::sort(spans);
  Neighbours neighbours(subproblem.blocks.size());
  std::size_t overlaps = 0;
  for (auto span = spans.begin(); span != spans.end(); ++span) {
    const auto [begin, end, block] = *span;
    for (auto later = span + 1; later != spans.end() && std::get<0>(*later) < end; ++later) {
      if (++overlaps > kMostOverlapsPerSpan * spans.size()) return nullptr;
      neighbours[block].push_back(std::get<2>(*later));
      neighbours[std::get<2>(*later)].push_back(block);
      work += 4;
    }
  }
  return std::make_unique<FirstFit>(subproblem, std::move(neighbours));
}

FirstFit::FirstFit(const Subproblem& subproblem, Neighbours neighbours)
    : blocks_(subproblem.blocks), neighbours_(std::move(neighbours)) {
  for (std::uint32_t i = 0; i < blocks_.size(); ++i) order_.emplace_back(0, i);
}

Packing FirstFit::Attempt(Bytes goal, Work& work) {
  if (attempts_ % kAttemptsPerRun == 0) {
    // Runs take turns to start from size, from area, and from length above all.
    const auto length_weight = static_cast<std::int64_t>(attempts_ / kAttemptsPerRun % 3);
    for (auto& [rank, block] : order_) {
      std::uint64_t length = 0;
      for (const Span& span : blocks_[block].spans) length += span.end - span.begin;
      rank = -Log(blocks_[block].size) - length_weight * Log(length);
    }
  }
  ++attempts_;
  Packing packing = Place(order_, work);
  for (auto& [rank, block] : order_) {
    if (packing.offsets[block] + blocks_[block].size > goal) rank -= random_.Below(kMostBlame);
  }
  return packing;
}

// Placing the highest first turns a packing upside down, and no block ends further from the new
// bottom than it was from the old top.
Packing FirstFit::Compact(const Packing& packing, Work& work) const {
  Order order = order_;
  Packing settled = packing;
  for (int turn = 0; turn < 2; ++turn) {
    for (auto& [rank, block] : order) {
      rank = -static_cast<std::int64_t>(settled.offsets[block] + blocks_[block].size);
    }
    settled = Place(order, work);
  }
  return settled;
}

Packing FirstFit::Place(Order& order, Work& work) const {
  constexpr Bytes kUnplaced = UINT64_MAX;
  std::ranges::sort(order);
  Packing packing{.offsets = std::vector<Bytes>(blocks_.size(), kUnplaced)};
  std::vector<std::pair<Bytes, Bytes>> taken;
  for (const auto& [rank, block] : order) {
    taken.clear();
    for (const std::uint32_t other : neighbours_[block]) {
      const Bytes low = packing.offsets[other];
      if (low != kUnplaced) taken.emplace_back(low, low + blocks_[other].size);
    }
    std::ranges::sort(taken);
    Bytes offset = 0;
    for (const auto& [low, high] : taken) {
      if (low >= offset + blocks_[block].size) break;
      offset = std::max(offset, high);
    }
    packing.offsets[block] = offset;
    packing.extent = std::max(packing.extent, offset + blocks_[block].size);
    work += 25 + 4 * neighbours_[block].size();
  }
  return packing;
}

}  // namespace commpool::client::packer
