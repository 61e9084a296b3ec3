// What a group promises of its buffers, on every back end.
#include <array>
#include <fstream>
#include <random>
#include <sstream>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::Not;

class Buffers : public Contract {
 protected:
  // Acquires and releases at random, with a different byte in each live buffer.
  void Churn(Group& group, unsigned seed) {
    std::mt19937 random(seed);
    std::array<Buffer, 12> live;
    for (int turn = 0; turn < 200; ++turn) {
      const auto slot = static_cast<std::uint8_t>(random() % live.size());
      Buffer& buffer = live[slot];
      if (buffer) {
        ASSERT_TRUE(device().Holds(buffer, slot)) << "turn " << turn;
        buffer.Release();
        continue;
      }
      const std::uint64_t size = 1 + random() % (turn % 8 == 0 ? 3 * kMiB : 64 << 10);
      Buffer fresh = trainer().Acquire(group, size);
      ASSERT_EQ(fresh.size(), size);
      ASSERT_EQ(Address(fresh.data()) % 512, 0);
      ASSERT_EQ(fresh.offset() % 512, 0);
      for (const Buffer& other : live) ASSERT_FALSE(other && Overlap(fresh, other));
      device().Fill(fresh, slot);
      buffer = std::move(fresh);
    }
  }

  // Three buffers of 2 MiB, of which at most two are live. Returns their offsets.
  std::vector<std::uint64_t> Step(Group& group) {
    std::vector<std::uint64_t> offsets;
    Buffer previous;
    for (int i = 0; i < 3; ++i) {
      Buffer next = trainer().Acquire(group, 2 * kMiB);
      offsets.push_back(next.offset());
      previous = std::move(next);
    }
    previous.Release();
    group.MarkStep();
    return offsets;
  }

  const Device& device() { return trainer().device(); }

 private:
  static bool Overlap(const Buffer& a, const Buffer& b) {
    return Address(a.data()) < Address(b.data()) + b.size() &&
           Address(b.data()) < Address(a.data()) + a.size();
  }
};

TEST_F(Buffers, AreAlignedApartAndHoldTheirDataWithoutAPlan) {
  Group group = trainer().Open();
  Churn(group, 1);
}

TEST_F(Buffers, AreAlignedApartAndHoldTheirDataInAReservedSlab) {
  Group group = trainer().Open();
  group.Reserve(64 * kMiB);
  Churn(group, 2);
  EXPECT_EQ(group.stats().slabs, 1);
}

TEST_F(Buffers, AreAlignedApartAndHoldTheirDataInAPlanAndAfterLeavingIt) {
  Group group = trainer().Open();
  for (const unsigned seed : {3, 3, 4, 4, 3}) {
    Churn(group, seed);
    group.MarkStep();
  }
  EXPECT_GT(group.stats().planned_acquires, 0);
  EXPECT_EQ(group.stats().departures, 1);
}

TEST_F(Buffers, ComeFromAReservedSlabWithoutTheDaemon) {
  Group group = trainer().Open();
  group.Reserve(4 * kMiB);
  EXPECT_THAT(daemon().Leases(),
              ElementsAre(AllOf(Field(&LeaseView::pool, device().pool()),
                                Field(&LeaseView::group, "contract"),
                                Field(&LeaseView::size_bytes, 4 * kMiB),
                                Field(&LeaseView::holders, ElementsAre(::getpid())))));
  const std::uint64_t calls = group.stats().daemon_calls;
  const Buffer first = trainer().Acquire(group, 3 * kMiB);
  const Buffer second = trainer().Acquire(group, kMiB);
  EXPECT_EQ(first.slab(), second.slab());
  EXPECT_EQ(group.stats().daemon_calls, calls);
}

TEST_F(Buffers, ThatOutgrowTheReservationGetASlabOfTheirOwn) {
  Group group = trainer().Open();
  group.Reserve(2 * kMiB);
  const Buffer inside = trainer().Acquire(group, kMiB);
  const Buffer outside = trainer().Acquire(group, 2 * kMiB);
  EXPECT_NE(inside.slab(), outside.slab());
  EXPECT_EQ(group.stats().departures, 1);
}

TEST_F(Buffers, OfTheFirstStepArePackedIntoOneSlabAtItsEnd) {
  Group group = trainer().Open();
  Step(group);
  const Stats stats = group.stats();
  EXPECT_EQ(stats.plans, 1);
  EXPECT_EQ(stats.slabs, 1);
  EXPECT_EQ(stats.planned_bytes, 4 * kMiB);
  EXPECT_EQ(daemon().LeasedBytes(device().pool()), 4 * kMiB);
  std::vector<std::uint64_t> planned;
  for (const PlanEntry& entry : group.plan()) planned.push_back(entry.offset);
  EXPECT_EQ(Step(group), planned);
}

TEST_F(Buffers, OfASteadyStepNeedNoCallToTheDaemon) {
  Group group = trainer().Open();
  trainer().Connect(group);
  Step(group);
  const Stats learned = group.stats();
  for (int i = 0; i < 50; ++i) Step(group);
  EXPECT_EQ(group.stats().daemon_calls, learned.daemon_calls);
  EXPECT_EQ(group.stats().planned_acquires, learned.planned_acquires + 150);
  group.Close();
}

TEST_F(Buffers, ThatLiveAcrossABoundaryKeepTheirPlaceAndData) {
  Group group = trainer().Open();
  const Buffer kept = trainer().Acquire(group, kMiB);
  const void* place = kept.data();
  device().Fill(kept, 7);
  for (int i = 0; i < 3; ++i) {
    device().Fill(trainer().Acquire(group, kMiB), 8);
    group.MarkStep();
  }
  EXPECT_EQ(kept.data(), place);
  EXPECT_TRUE(device().Holds(kept, 7));
}

TEST_F(Buffers, OutliveTheirGroupAndTakeTheirSlabWithThem) {
  Buffer buffer;
  {
    Group group = trainer().Open();
    trainer().Connect(group);
    group.Reserve(2 * kMiB);
    buffer = trainer().Acquire(group, kMiB);
    device().Fill(buffer, 9);
    group.Close();
    EXPECT_THAT([&] { std::ignore = group.Acquire(1); }, FailsWith(COMMPOOL_FAILED_PRECONDITION));
  }
  EXPECT_TRUE(device().Holds(buffer, 9));
  EXPECT_EQ(daemon().LeasedBytes(), 2 * kMiB);
  buffer.Release();
  EXPECT_EQ(daemon().LeasedBytes(), 0);
}

TEST_F(Buffers, ArePoisonedOnReleaseIfThatIsAskedFor) {
  GroupOptions options = trainer().Options();
  options.poison = true;
  Group group = trainer().session().OpenGroup(options);
  group.Reserve(2 * kMiB);
  device().Fill(trainer().Acquire(group, 2 * kMiB), 1);
  EXPECT_TRUE(device().Holds(trainer().Acquire(group, 2 * kMiB), 0xff));
}

TEST_F(Buffers, ThatDoNotFitInThePoolAreRefusedAndNameTheHolder) {
  StartDaemon({"--host-limit", "8MiB", "--gpu-limit", "8MiB"});
  Group group = trainer().Open();
  const Buffer held = trainer().Acquire(group, 6 * kMiB);
  EXPECT_THAT([&] { std::ignore = trainer().Acquire(group, 4 * kMiB); },
              FailsWith(COMMPOOL_OUT_OF_MEMORY, Cat(::getpid())));
  EXPECT_EQ(daemon().LeasedBytes(), 6 * kMiB);
  EXPECT_TRUE(trainer().Acquire(group, 2 * kMiB));
}

TEST_F(Buffers, LeaveNothingLeasedAfterATrim) {
  Group group = trainer().Open();
  trainer().Connect(group);
  Step(group);
  group.Trim();
  EXPECT_EQ(group.stats().planned_bytes, 0);
  EXPECT_EQ(daemon().LeasedBytes(), 0);
}

TEST_F(Buffers, AreMadeByADaemonThatNeverHasAContext) {
  SKIP_UNLESS_SIM();
  const TempDir dir;
  StartDaemon({}, {{"COMMPOOL_SIM_TRACE", dir.path() / "trace"}});
  Group group = trainer().Open();
  trainer().Connect(group);
  Step(group);
  group.Close();
  std::ostringstream trace;
  trace << std::ifstream(dir.path() / "trace").rdbuf();
  EXPECT_THAT(trace.str(), AllOf(HasSubstr("cuMemCreate 0"), Not(HasSubstr("Ctx")),
                                 Not(HasSubstr("violation"))));
}

}  // namespace
}  // namespace commpool::testing
