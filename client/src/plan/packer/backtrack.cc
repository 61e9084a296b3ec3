#include "client/src/plan/packer/backtrack.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace commpool::client::packer {
namespace {

constexpr Bytes kUnplaced = UINT64_MAX;

}  // namespace

Backtracker::Backtracker(const Subproblem& subproblem, const Neighbours& neighbours)
    : subproblem_(subproblem), neighbours_(neighbours), order_(subproblem.blocks.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](std::uint32_t i) {
    const Span& span = subproblem.blocks[i].spans[0];
    return std::pair(span.begin, ~span.end);
  });
}

std::optional<Packing> Backtracker::Fit(Bytes capacity, bool may_float, Work allowance,
                                        Work& work) {
  const std::uint64_t rules = Mix(capacity * 2 + (may_float ? 1 : 0));
  offsets_.assign(order_.size(), kUnplaced);
  options_.clear();
  std::vector<Choice> choices;
  for (const Work limit = work + allowance; choices.size() < order_.size();) {
    const std::uint32_t block = order_[choices.size()];
    choices.push_back({options_.size(), Layout(block, rules)});
    if (!dead_ends_.contains(choices.back().layout)) ListOptions(block, capacity, may_float);
    work += 20 + 3 * neighbours_[block].size();

    while (!choices.empty() && options_.size() == choices.back().first_option) {
      dead_ends_.insert(choices.back().layout);
      choices.pop_back();
      offsets_[order_[choices.size()]] = kUnplaced;
    }
    if (choices.empty() || work > limit) return std::nullopt;
    offsets_[order_[choices.size() - 1]] = options_.back();
    options_.pop_back();
  }
  return subproblem_.PackingOf(offsets_);
}

std::uint64_t Backtracker::Layout(std::uint32_t block, std::uint64_t rules) const {
  std::uint64_t hash = Mix(rules + block);
  for (const std::uint32_t other : neighbours_[block]) {
    if (offsets_[other] != kUnplaced) hash = Mix(hash + offsets_[other]);
  }
  return hash;
}

// Those that leave no margin are tried first. Otherwise the order is random.
void Backtracker::ListOptions(std::uint32_t block, Bytes capacity, bool may_float) {
  taken_.assign(1, {capacity, capacity});
  for (const std::uint32_t other : neighbours_[block]) {
    if (offsets_[other] == kUnplaced) continue;
    taken_.emplace_back(offsets_[other], offsets_[other] + subproblem_.blocks[other].size);
  }
  std::ranges::sort(taken_);
  const Bytes size = subproblem_.blocks[block].size;
  const auto offer = [&](Bytes margin) {
    const std::size_t tier = options_.size();
    Bytes low = 0;
    for (const auto& [high, next_low] : taken_) {
      if (high >= low + margin + size) {
        for (const Bytes offset : {low + margin, high - margin - size}) {
          options_.push_back(offset);
          std::swap(options_.back(), options_[tier + random_.Below(options_.size() - tier)]);
        }
      }
      low = std::max(low, next_low);
    }
  };
  if (may_float) {
    for (const std::uint32_t other : neighbours_[block]) {
      if (offsets_[other] == kUnplaced) offer(subproblem_.blocks[other].size);
    }
  }
  offer(0);
}

}  // namespace commpool::client::packer
