// Packing is NP-hard, so this is a search with a budget, which stops as soon as it reaches the peak
// of live bytes. A step is separated into parts, and all the work goes to the part that is highest.
#include "client/src/plan/packer/packer.h"

#include <algorithm>
#include <deque>
#include <map>
#include <queue>
#include <utility>

#include "client/src/plan/packer/solver.h"
#include "client/src/plan/packer/subproblem.h"

namespace commpool::client {
namespace {

using packer::Part;
using packer::Solver;
using packer::Subproblem;
using packer::Work;

constexpr Work kBudget = 8'000'000;  // A few hundredths of a second.
constexpr Work kLongStep = 1000;     // In blocks.
constexpr Work kLeastWorkPerBlock = 600;
constexpr Work kMostOvertime = 6;  // In budgets.

// A search gains by making hundreds of attempts. A step too long for that gets only a few, so that
// planning time grows no faster than the step. A short one that still wastes much gets overtime.
Work Budget(Work blocks, bool wasteful) {
  if (blocks > kLongStep) {
    return std::max(kBudget * kLongStep / blocks, kLeastWorkPerBlock * blocks);
  }
  if (!wasteful) return kBudget;
  return std::min(kBudget * kLongStep * kLongStep / (blocks * blocks), kBudget * kMostOvertime);
}

void Improve(std::deque<Solver>& solvers, Bytes peak) {
  Work work = 0;
  Work blocks = 0;
  std::priority_queue<std::pair<Bytes, std::size_t>> highest;
  for (std::size_t i = 0; i < solvers.size(); ++i) {
    blocks += solvers[i].best().offsets.size();
    highest.emplace(solvers[i].excess(), i);
  }
  while (!highest.empty()) {
    const auto [excess, i] = highest.top();
    if (excess == 0 || work >= Budget(blocks, /*wasteful=*/excess > peak / 10)) return;
    highest.pop();
    solvers[i].Improve(work);
    highest.emplace(solvers[i].excess(), i);
  }
}

Bytes Extent(std::span<const PackItem> items, std::span<const Bytes> offsets) {
  Bytes extent = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    extent = std::max(extent, offsets[i] + items[i].size);
  }
  return extent;
}

}  // namespace

Packing Pack(std::span<const PackItem> items) {
  std::vector<Bytes> offsets(items.size());
  std::vector<Part> parts = packer::Separate(items, offsets);
  Bytes peak = Extent(items, offsets);  // Of the items that are in no part.
  for (const Part& part : parts) peak = std::max(peak, part.base + part.subproblem.Peak());

  // The micro-batches of a step are equal parts, and are solved once.
  std::map<std::pair<Bytes, Subproblem>, std::vector<const Part*>> alike;
  for (Part& part : parts) alike[{part.base, std::move(part.subproblem)}].push_back(&part);
  std::deque<Solver> solvers;
  for (const auto& [key, copies] : alike) solvers.emplace_back(key.second, peak - key.first);

  Improve(solvers, peak);

  auto solver = solvers.begin();
  for (const auto& [key, copies] : alike) {
    const Packing& best = solver++->best();
    for (const Part* part : copies) {
      for (std::size_t i = 0; i < part->items.size(); ++i) {
        offsets[part->items[i]] = part->base + best.offsets[i];
      }
    }
  }
  const Bytes extent = Extent(items, offsets);
  return {std::move(offsets), extent};
}

}  // namespace commpool::client
