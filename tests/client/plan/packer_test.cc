#include "client/src/plan/packer/packer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <string>
#include <tuple>

#include "tests/client/plan/problems.h"

namespace commpool::problems {

void PrintTo(const Construction& construction, std::ostream* out) { *out << construction.name; }

namespace {

using client::Lifetime;
using client::Pack;
using client::Packing;
using client::PackItem;
using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

bool LiveTogether(const PackItem& a, const PackItem& b) {
  for (const Lifetime& x : a.lifetimes) {
    for (const Lifetime& y : b.lifetimes) {
      if (x.begin < y.end && y.begin < x.end) return true;
    }
  }
  return false;
}

// Compares every pair of items.
AssertionResult IsSound(const Problem& items, const Packing& packing) {
  if (packing.offsets.size() != items.size()) return AssertionFailure() << "offsets are missing";
  Bytes extent = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const Bytes low = packing.offsets[i];
    const Bytes high = low + items[i].size;
    extent = std::max(extent, high);
    if (low % 512 != 0) return AssertionFailure() << i << " is misaligned at " << low;
    for (std::size_t j = 0; j < i; ++j) {
      if (low < packing.offsets[j] + items[j].size && packing.offsets[j] < high &&
          LiveTogether(items[i], items[j])) {
        return AssertionFailure() << i << " overlaps " << j;
      }
    }
  }
  if (extent != packing.extent) return AssertionFailure() << "the extent is really " << extent;
  return AssertionSuccess();
}

// Plays the step through, for those that are too long for IsSound().
AssertionResult PlaysWithoutOverlap(const Problem& items, const Packing& packing) {
  std::vector<std::tuple<std::uint32_t, bool, std::size_t>> events;
  for (std::size_t i = 0; i < items.size(); ++i) {
    for (const auto& [begin, end] : items[i].lifetimes) {
      events.insert(events.end(), {{begin, true, i}, {end, false, i}});
    }
  }
  std::ranges::sort(events);
  std::map<Bytes, Bytes> live = {{0, 0}, {packing.extent + 1, packing.extent}};  // Top to bottom.
  for (const auto& [time, acquires, i] : events) {
    const Bytes top = packing.offsets[i] + items[i].size;
    if (!acquires) {
      live.erase(top);
    } else if (const auto above = live.upper_bound(packing.offsets[i]);
               above == live.end() || above->second < top) {
      return AssertionFailure() << i << " has no room at time " << time;
    } else {
      live.emplace(top, packing.offsets[i]);
    }
  }
  return AssertionSuccess();
}

double OverPeak(const Problem& items, const Packing& packing) {
  return static_cast<double>(packing.extent) / static_cast<double>(PeakLive(items));
}

const Construction& Named(std::string_view name) {
  for (const auto constructions : {PerfectConstructions(), RandomConstructions()}) {
    const auto found = std::ranges::find(constructions, name, &Construction::name);
    if (found != constructions.end()) return *found;
  }
  throw std::invalid_argument(std::string(name));
}

TEST(PackerTest, NoItemsTakeNoBytes) {
  const Packing packing = Pack({});
  EXPECT_THAT(packing.offsets, ::testing::IsEmpty());
  EXPECT_EQ(packing.extent, 0);
}

TEST(PackerTest, AnItemMayBeginAtTheTimeAnotherEndsInTheSameBytes) {
  const Packing packing = Pack(Problem{{1024, {{0, 1}}}, {512, {{1, 2}}}});
  EXPECT_THAT(packing.offsets, ::testing::ElementsAre(0, 0));
  EXPECT_EQ(packing.extent, 1024);
}

TEST(PackerTest, BytesAreReusedBetweenTheLifetimesOfAnItem) {
  const Problem items = {{2048, {{0, 2}, {6, 8}}}, {2048, {{2, 6}}}, {512, {{1, 3}}}};
  const Packing packing = Pack(items);
  EXPECT_TRUE(IsSound(items, packing));
  EXPECT_EQ(packing.extent, 2560);
}

TEST(PackerTest, TheLargestSizesAndTimesDoNotOverflow) {
  Problem items = Named("LongLives").make(200, 1);
  for (PackItem& item : items) {
    item.size = kMaxSize - item.size * 1'000'000;
    item.lifetimes[0].begin += UINT32_MAX - 399;
    item.lifetimes[0].end += UINT32_MAX - 399;
  }
  const Packing packing = Pack(items);
  EXPECT_TRUE(IsSound(items, packing));
  EXPECT_LE(OverPeak(items, packing), 1.05);
}

// Few sizes and times make for ties, chance matches and lifetimes that touch.
TEST(PackerTest, SmallTangledStepsNeverOverlap) {
  std::mt19937 random(1);
  for (int round = 0; round < 150; ++round) {
    Problem items(1 + random() % 14);
    const auto most_lifetimes = 1 + random() % 3;
    for (PackItem& item : items) {
      item.size = 512 * (1 + random() % 4);
      std::uint32_t time = random() % 6;
      for (auto left = 1 + random() % most_lifetimes; left > 0; --left) {
        const std::uint32_t begin = time + random() % 4;
        time = begin + 1 + random() % 4;
        item.lifetimes.push_back({begin, time});
      }
    }
    ASSERT_TRUE(IsSound(items, Pack(items))) << "round " << round;
  }
}

TEST(PackerTest, KindsOfStepShareOneSlabWithLittleWaste) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const Problem items = KindsOfStep(Named("ShortLives").make(150, seed), 2 + seed, seed);
    const Packing packing = Pack(items);
    ASSERT_TRUE(IsSound(items, packing)) << "seed " << seed;
    EXPECT_LE(OverPeak(items, packing), 1.10) << "seed " << seed;
  }
}

TEST(PackerTest, ShardedStepsTakeExactlyTheirPeak) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const Problem items = ShardedStep(20 + seed, /*prefetch=*/1, seed);
    const Packing packing = Pack(items);
    ASSERT_TRUE(IsSound(items, packing)) << "seed " << seed;
    EXPECT_EQ(packing.extent, PeakLive(items)) << "seed " << seed;
  }
}

// Layers of several sizes that are gathered far ahead do not always fit in their peak.
TEST(PackerTest, DeepPrefetchingSeldomCostsAnything) {
  int exact = 0;
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    const Problem items = ShardedStep(60, /*prefetch=*/2 + seed % 2, seed);
    const Packing packing = Pack(items);
    ASSERT_TRUE(IsSound(items, packing)) << "seed " << seed;
    EXPECT_LE(OverPeak(items, packing), 1.15) << "seed " << seed;
    exact += packing.extent == PeakLive(items) ? 1 : 0;
  }
  EXPECT_GE(exact, 90);
}

TEST(PackerTest, MicroBatchesPackAsTightlyAsOne) {
  const Problem once = Named("ArenaOf12Holes").make(200, 3);
  const auto ticks = static_cast<std::uint32_t>(2 * once.size());
  Problem items = {{512, {{0, 100 * ticks}}}};
  for (std::uint32_t start = 0; start < 100 * ticks; start += ticks) {
    for (const auto& [size, lifetimes] : once) {
      items.push_back({size, {{start + lifetimes[0].begin, start + lifetimes[0].end}}});
    }
  }
  const Packing packing = Pack(items);
  EXPECT_TRUE(PlaysWithoutOverlap(items, packing));
  EXPECT_EQ(packing.extent, Pack(once).extent + 512);
}

TEST(PackerTest, TheLongestRecordingPacksHoweverManyAreLiveAtOnce) {
  for (const std::string_view name : {"MixedLives", "Crowd"}) {
    const Problem items = Named(name).make(65536, 1);
    const Packing packing = Pack(items);
    EXPECT_TRUE(PlaysWithoutOverlap(items, packing)) << name;
    EXPECT_LE(OverPeak(items, packing), 1.15) << name;
  }
}

class ConstructionTest : public ::testing::TestWithParam<Construction> {};

TEST_P(ConstructionTest, PacksWithoutOverlapAndAlwaysAlike) {
  const Problem items = GetParam().make(200, 7);
  const Packing packing = Pack(items);
  EXPECT_TRUE(IsSound(items, packing));
  EXPECT_EQ(Pack(Problem(items)).offsets, packing.offsets);
}

const auto kName = [](const auto& info) { return std::string(info.param.name); };
INSTANTIATE_TEST_SUITE_P(Perfect, ConstructionTest,
                         ::testing::ValuesIn(PerfectConstructions().begin(),
                                             PerfectConstructions().end()),
                         kName);
INSTANTIATE_TEST_SUITE_P(Random, ConstructionTest,
                         ::testing::ValuesIn(RandomConstructions().begin(),
                                             RandomConstructions().end()),
                         kName);

}  // namespace
}  // namespace commpool::problems
