#include "client/src/plan/arena.h"

#include <algorithm>
#include <tuple>

#include "common/check.h"

namespace commpool::client {
namespace {

constexpr auto kByPlace = [](const Range& a, const Range& b) {
  return std::tie(a.slab, a.offset) < std::tie(b.slab, b.offset);
};

constexpr auto kBySize = [](const Range& a, const Range& b) {
  return std::tie(a.size, a.slab, a.offset) < std::tie(b.size, b.slab, b.offset);
};

bool Touch(const Range& low, const Range& high) {
  return low.slab == high.slab && low.offset + low.size == high.offset;
}

bool Overlap(const Range& low, const Range& high) {
  return low.slab == high.slab && low.offset + low.size > high.offset;
}

auto Find(std::vector<Range>& sorted, const Range& range, auto order) {
  return std::ranges::lower_bound(sorted, range, order);
}

}  // namespace

void Arena::Add(SlabId slab, Bytes size, std::vector<Range> taken) {
  std::ranges::sort(taken, kByPlace);
  taken.push_back({slab, size, 0});
  Bytes offset = 0;
  for (const Range& range : taken) {
    if (range.offset > offset) Give({slab, offset, range.offset - offset});
    offset = range.offset + range.size;
  }
}

void Arena::Remove(SlabId slab) {
  const auto in_slab = [slab](const Range& range) { return range.slab == slab; };
  std::erase_if(by_place_, in_slab);
  std::erase_if(by_size_, in_slab);
}

std::optional<Range> Arena::Take(Bytes size) {
  const auto best = std::ranges::lower_bound(by_size_, size, {}, &Range::size);
  if (best == by_size_.end()) return std::nullopt;
  const Range hole = *best;
  by_size_.erase(best);
  const auto place = Find(by_place_, hole, kByPlace);
  if (hole.size == size) {
    by_place_.erase(place);
  } else {
    *place = {hole.slab, hole.offset + size, hole.size - size};
    by_size_.insert(Find(by_size_, *place, kBySize), *place);
  }
  return Range{hole.slab, hole.offset, size};
}

std::vector<Range> Arena::TakeWithin(Range range) {
  std::vector<Range> taken;
  for (const Range& hole : std::vector(by_place_)) {
    const Bytes hole_end = hole.offset + hole.size;
    const Bytes begin = std::max(hole.offset, range.offset);
    const Bytes end = std::min(hole_end, range.offset + range.size);
    if (hole.slab != range.slab || begin >= end) continue;
    by_place_.erase(Find(by_place_, hole, kByPlace));
    by_size_.erase(Find(by_size_, hole, kBySize));
    if (hole.offset < begin) Give({hole.slab, hole.offset, begin - hole.offset});
    if (end < hole_end) Give({hole.slab, end, hole_end - end});
    taken.push_back({hole.slab, begin, end - begin});
  }
  return taken;
}

void Arena::Give(Range range) {
  auto place = Find(by_place_, range, kByPlace);
  COMMPOOL_CHECK((place == by_place_.end() || !Overlap(range, *place)) &&
                     (place == by_place_.begin() || !Overlap(place[-1], range)),
                 "the range at offset ", range.offset, " is given back twice");
  if (place != by_place_.end() && Touch(range, *place)) {
    range.size += place->size;
    by_size_.erase(Find(by_size_, *place, kBySize));
    place = by_place_.erase(place);
  }
  if (place != by_place_.begin() && Touch(place[-1], range)) {
    by_size_.erase(Find(by_size_, place[-1], kBySize));
    place[-1].size += range.size;
    range = place[-1];
  } else {
    by_place_.insert(place, range);
  }
  by_size_.insert(Find(by_size_, range, kBySize), range);
}

}  // namespace commpool::client
