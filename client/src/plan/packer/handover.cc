#include "client/src/plan/packer/handover.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace commpool::client::packer {
namespace {

// Among more subsets than this, equal sums are mostly chance.
constexpr std::size_t kMostSubsets = 600;
constexpr std::size_t kMaskBits = 32;

// One end of a span.
struct End {
  Bytes size;
  std::uint32_t* handover;
};

// The ends on one side of a boundary that no handover has been found for, by ascending size.
using Side = std::vector<End>;

struct Subset {
  Bytes sum;
  std::uint32_t mask;

  auto operator<=>(const Subset&) const = default;
};

void DropTaken(Side& side) {
  std::erase_if(side, [](const End& end) { return end.handover == nullptr; });
}

void Take(End& end, std::uint32_t handover) { *std::exchange(end.handover, nullptr) = handover; }

void MatchSingles(Side& ending, Side& beginning, std::uint32_t& handovers) {
  auto next = beginning.begin();
  for (End& end : ending) {
    while (next != beginning.end() && next->size < end.size) ++next;
    if (next == beginning.end() || next->size != end.size) continue;
    Take(end, handovers);
    Take(*next++, handovers++);
  }
  DropTaken(ending);
  DropTaken(beginning);
}

// Lists the subsets that are neither empty nor all of `side`, smallest first, in whole ranks up to
// `most` members for as long as they stay few.
std::vector<Subset> Subsets(const Side& side, std::size_t most) {
  std::vector<Subset> subsets = {{0, 0}};
  std::size_t rank_begin = 0;
  for (std::size_t members = 1; members <= most && members < side.size(); ++members) {
    const std::size_t rank_end = subsets.size();
    const std::size_t coming = (rank_end - rank_begin) * (side.size() - members + 1) / members;
    if (rank_end + coming > kMostSubsets) break;
    for (std::size_t i = rank_begin; i < rank_end; ++i) {
      const auto [sum, mask] = subsets[i];
      for (std::size_t next = std::bit_width(mask); next < side.size(); ++next) {
        subsets.push_back({sum + side[next].size, mask | 1U << next});
      }
    }
    rank_begin = rank_end;
  }
  subsets.erase(subsets.begin());
  return subsets;
}

// Returns whether it found any handover with at most `most` blocks on each side.
bool MatchSubsets(Side& ending, Side& beginning, std::size_t most, std::uint32_t& handovers,
                  Work& work) {
  if (std::min(ending.size(), beginning.size()) < 2) return false;
  if (std::max(ending.size(), beginning.size()) > kMaskBits) return false;
  std::vector<Subset> olds = Subsets(ending, most);
  std::ranges::sort(olds);
  std::vector<std::tuple<int, std::uint32_t, std::uint32_t>> matches;
  for (const auto [sum, mask] : Subsets(beginning, most)) {
    work += 20;
    const auto old = std::ranges::lower_bound(olds, Subset{sum, 0});
    if (old == olds.end() || old->sum != sum) continue;
    matches.emplace_back(std::popcount(old->mask) + std::popcount(mask), old->mask, mask);
  }
  work += 20 * olds.size();

  // The fewer blocks a match has, the less likely it is to be chance.
  std::ranges::sort(matches);
  std::uint32_t old_taken = 0;
  std::uint32_t new_taken = 0;
  for (auto [blocks, old_mask, new_mask] : matches) {
    if ((old_mask & old_taken) != 0 || (new_mask & new_taken) != 0) continue;
    old_taken |= old_mask;
    new_taken |= new_mask;
    for (; old_mask != 0; old_mask &= old_mask - 1) {
      Take(ending[std::countr_zero(old_mask)], handovers);
    }
    for (; new_mask != 0; new_mask &= new_mask - 1) {
      Take(beginning[std::countr_zero(new_mask)], handovers);
    }
    ++handovers;
  }
  DropTaken(ending);
  DropTaken(beginning);
  return !matches.empty();
}

}  // namespace

void SplitHandovers(Subproblem& subproblem, Work& work) {
  std::vector<Side> ending(subproblem.sections + 1);
  std::vector<Side> beginning(subproblem.sections + 1);
  std::vector<std::pair<Bytes, std::size_t>> by_size;
  by_size.reserve(subproblem.blocks.size());
  for (const Block& block : subproblem.blocks) by_size.emplace_back(block.size, by_size.size());
  std::ranges::sort(by_size);
  for (const auto& [size, block] : by_size) {
    for (Span& span : subproblem.blocks[block].spans) {
      ending[span.end].push_back({size, &span.to});
      beginning[span.begin].push_back({size, &span.from});
      work += 100;
    }
  }
  for (std::uint32_t t = 1; t < subproblem.sections; ++t) {
    MatchSingles(ending[t], beginning[t], subproblem.handovers);
    MatchSubsets(ending[t], beginning[t], 2, subproblem.handovers, work);
    if (std::max(ending[t].size(), beginning[t].size()) <= 3) continue;
    while (MatchSubsets(ending[t], beginning[t], kMaskBits, subproblem.handovers, work)) {
    }
  }
}

}  // namespace commpool::client::packer
