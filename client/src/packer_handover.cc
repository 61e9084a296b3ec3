#include "client/src/packer_handover.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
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

void SplitHandovers(Puzzle& puzzle, Work& work) {
  std::vector<Side> ending(puzzle.sections + 1);
  std::vector<Side> beginning(puzzle.sections + 1);
  std::vector<std::pair<Bytes, std::size_t>> by_size;
  by_size.reserve(puzzle.blocks.size());
  for (const Block& block : puzzle.blocks) by_size.emplace_back(block.size, by_size.size());
  std::ranges::sort(by_size);
  for (const auto& [size, block] : by_size) {
    for (Span& span : puzzle.blocks[block].spans) {
      ending[span.end].push_back({size, &span.to});
      beginning[span.begin].push_back({size, &span.from});
      work += 100;
    }
  }
  for (std::uint32_t t = 1; t < puzzle.sections; ++t) {
    MatchSingles(ending[t], beginning[t], puzzle.handovers);
    MatchSubsets(ending[t], beginning[t], 2, puzzle.handovers, work);
    if (std::max(ending[t].size(), beginning[t].size()) <= 3) continue;
    while (MatchSubsets(ending[t], beginning[t], kMaskBits, puzzle.handovers, work)) {
    }
  }
}

void PlugHoles(Puzzle& puzzle, Work& work) {
  std::vector<std::int64_t> surpluses = puzzle.Surpluses();
  const Bytes peak = puzzle.Peak();
  surpluses[0] += static_cast<std::int64_t>(peak);
  surpluses[puzzle.sections] -= static_cast<std::int64_t>(peak);

  // Handovers whose surpluses cancel out form a trail. Trail 0 has those that found no match.
  std::vector<std::uint32_t> trail_of(puzzle.handovers);
  Side leaving;
  Side taking;
  for (std::uint32_t h = 0; h < puzzle.handovers; ++h) {
    if (surpluses[h] > 0) leaving.push_back({static_cast<Bytes>(surpluses[h]), &trail_of[h]});
    if (surpluses[h] < 0) taking.push_back({static_cast<Bytes>(-surpluses[h]), &trail_of[h]});
  }
  std::ranges::stable_sort(leaving, {}, &End::size);
  std::ranges::stable_sort(taking, {}, &End::size);
  std::uint32_t count = 1;
  MatchSingles(leaving, taking, count);
  MatchSubsets(leaving, taking, 2, count, work);
  if (leaving.size() + taking.size() > 3) {
    std::ranges::replace(trail_of, 0U, count);  // Too many to be one trail.
  }

  std::vector<std::set<std::pair<std::uint32_t, std::uint32_t>>> trails(count);  // In time order.
  const auto note = [&](std::uint32_t time, std::uint32_t h) {
    if (surpluses[h] != 0 && trail_of[h] < count) trails[trail_of[h]].emplace(time, h);
  };
  for (const Block& block : puzzle.blocks) {
    for (const Span& span : block.spans) {
      note(span.begin, span.from);
      note(span.end, span.to);
    }
  }
  const std::size_t unplugged = puzzle.blocks.size();
  for (const auto& trail : trails) {
    const std::size_t before = puzzle.blocks.size();
    std::int64_t idle = 0;
    for (auto at = trail.begin(); at != trail.end() && std::next(at) != trail.end(); ++at) {
      const auto [begin, from] = *at;
      const auto [end, to] = *std::next(at);
      idle += surpluses[from];
      if (idle <= 0 || begin == end) {
        puzzle.blocks.resize(before);
        break;
      }
      puzzle.blocks.push_back({static_cast<Bytes>(idle), {{begin, end, from, to}}});
    }
  }
  if (puzzle.Peak() > peak) puzzle.blocks.resize(unplugged);  // Some match was chance.
}

Fusion::Fusion(Puzzle original, Work& work) : puzzle_(std::move(original)) {
  for (std::uint32_t i = 0; i < puzzle_.blocks.size(); ++i) places_.push_back({i, 0});
  // Each round makes way for the next. Stopping once they gain little keeps the total linear.
  for (bool gaining = true; gaining;) {
    const std::size_t before = puzzle_.blocks.size();
    Follow(Join());
    Follow(Stack());
    if (puzzle_.blocks.size() == before) break;
    gaining = before - puzzle_.blocks.size() > before / 64;
    puzzle_ = Puzzle(std::move(puzzle_.blocks));
    SplitHandovers(puzzle_, work);
  }
}

std::vector<Fusion::Place> Fusion::Stack() {
  std::vector<Block> old = std::exchange(puzzle_.blocks, {});
  std::vector<std::uint32_t> order(old.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::uint32_t i) -> auto& { return old[i].spans; });
  std::vector<Place> moves(old.size());
  std::vector<Block>& stacks = puzzle_.blocks;
  for (const std::uint32_t i : order) {
    if (stacks.empty() || stacks.back().spans != old[i].spans) {
      stacks.push_back({0, std::move(old[i].spans)});
    }
    moves[i] = {static_cast<std::uint32_t>(stacks.size() - 1), stacks.back().size};
    stacks.back().size += old[i].size;
  }
  return moves;
}

std::vector<Fusion::Place> Fusion::Join() {
  std::vector<Block> old = std::exchange(puzzle_.blocks, {});
  std::vector<std::uint32_t> members(puzzle_.handovers);
  for (const Block& block : old) {
    for (const Span& span : block.spans) {
      ++members[span.from];
      ++members[span.to];
    }
  }
  std::vector<std::uint32_t> order(old.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::uint32_t i) { return old[i].spans[0].begin; });

  constexpr std::uint32_t kNone = UINT32_MAX;
  std::vector<std::uint32_t> giver(puzzle_.handovers, kNone);
  std::vector<Place> moves(old.size());
  std::vector<Block>& chains = puzzle_.blocks;
  for (const std::uint32_t i : order) {
    const Span span = old[i].spans[0];
    const bool single = old[i].spans.size() == 1;
    std::uint32_t chain = single && members[span.from] == 2 ? giver[span.from] : kNone;
    if (chain != kNone && chains[chain].size == old[i].size) {
      chains[chain].spans[0].end = span.end;
      chains[chain].spans[0].to = span.to;
    } else {
      chain = static_cast<std::uint32_t>(chains.size());
      chains.push_back(std::move(old[i]));
    }
    if (single) giver[span.to] = chain;
    moves[i] = {chain, 0};
  }
  return moves;
}

void Fusion::Follow(const std::vector<Place>& moves) {
  for (Place& place : places_) {
    place = {moves[place.block].block, moves[place.block].offset + place.offset};
  }
}

std::vector<Bytes> Fusion::Unfuse(const std::vector<Bytes>& fused) const {
  std::vector<Bytes> offsets;
  offsets.reserve(places_.size());
  for (const auto& [block, offset] : places_) offsets.push_back(fused[block] + offset);
  return offsets;
}

}  // namespace commpool::client::packer
