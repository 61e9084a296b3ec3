#include "client/src/plan/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace commpool::client {
namespace {

constexpr SlabId kFirst{1};
constexpr SlabId kSecond{2};

TEST(Arena, TakesTheSmallestHoleThatFits) {
  Arena arena;
  arena.Add(kFirst, 100);
  arena.Add(kSecond, 30);
  EXPECT_EQ(arena.Take(20), (Range{kSecond, 0, 20}));
  EXPECT_EQ(arena.Take(20), (Range{kFirst, 0, 20}));
  EXPECT_EQ(arena.Take(10), (Range{kSecond, 20, 10}));
  EXPECT_EQ(arena.Take(81), std::nullopt);
}

TEST(Arena, NeverJoinsTwoSlabs) {
  Arena arena;
  arena.Add(kFirst, 10);
  arena.Add(kSecond, 20, {{kSecond, 0, 10}});
  EXPECT_EQ(arena.Take(20), std::nullopt);
}

TEST(Arena, HandsOutNothingOfARemovedSlab) {
  Arena arena;
  arena.Add(kFirst, 10);
  arena.Add(kSecond, 20);
  arena.Remove(kFirst);
  EXPECT_EQ(arena.Take(5), (Range{kSecond, 0, 5}));
}

// One flag for each byte. Returns the start of the shortest free run that fits.
std::optional<Bytes> BestFit(const std::vector<bool>& used, Bytes size) {
  std::optional<std::pair<Bytes, Bytes>> best;
  for (Bytes begin = 0, end = 0; begin < used.size(); begin = ++end) {
    while (end < used.size() && !used[end]) ++end;
    const std::pair run(end - begin, begin);
    if (run.first >= size && (!best || run < *best)) best = run;
  }
  return best ? std::optional(best->second) : std::nullopt;
}

TEST(Arena, AgreesWithAByteMapOverRandomCalls) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<bool> used(300);
    const auto mark = [&](const Range& range, bool value) {
      std::fill_n(used.begin() + static_cast<std::ptrdiff_t>(range.offset), range.size, value);
    };
    Arena arena;
    arena.Add(kFirst, used.size());
    std::vector<Range> live;
    for (int call = 0; call < 1000; ++call) {
      if (!live.empty() && random() % 2 == 0) {
        std::swap(live[random() % live.size()], live.back());
        arena.Give(live.back());
        mark(live.back(), false);
        live.pop_back();
        continue;
      }
      const Bytes size = 1 + random() % 40;
      const std::optional<Bytes> expected = BestFit(used, size);
      const std::optional<Range> range = arena.Take(size);
      ASSERT_EQ(range ? std::optional(range->offset) : std::nullopt, expected);
      if (range) mark(live.emplace_back(*range), true);
    }
    for (const Range& range : live) arena.Give(range);
    EXPECT_EQ(arena.Take(used.size()), (Range{kFirst, 0, used.size()}));
  }
}

}  // namespace
}  // namespace commpool::client
