// Learning, planning and replanning, on dry runs.
#include <gtest/gtest.h>

#include <deque>

#include "tests/client/group/workload.h"

namespace commpool::testing {
namespace {

constexpr std::uint64_t kPage = 4096;

// Two buffers at a time, and a large one alone.
const Calls kTraining = {{0, 3 * kMiB}, {1, 5 * kMiB}, {0, 0}, {0, 2 * kMiB},
                         {1, 0},        {0, 7 * kMiB}, {0, 0}};
const Calls kOther = {{0, 3 * kMiB}, {1, 9 * kMiB}, {0, 0}, {1, 0}};

class Placement : public ::testing::Test {
 protected:
  // Runs `steps` in turn until they have settled, and checks that they then cost nothing.
  void ExpectToSettle(const std::vector<Calls>& steps, std::uint64_t reserved) {
    const auto rounds = [&](int count) {
      for (int round = 0; round < count; ++round) {
        for (const Calls& step : steps) workload_.Step(step);
      }
      return group_.stats();
    };
    const Stats before = rounds(5);
    const Stats after = rounds(20);
    EXPECT_EQ(after.daemon_calls, before.daemon_calls);
    EXPECT_EQ(after.plans, before.plans);
    EXPECT_EQ(after.departures, before.departures);
    EXPECT_GT(after.planned_acquires, before.planned_acquires);
    EXPECT_EQ(after.reserved_bytes, reserved);
  }

  Group group_ = Group::DryRun(kPage);
  Workload workload_{group_};
};

TEST_F(Placement, LearnsWithinTheLivePeakAndThenHoldsOneSlab) {
  workload_.Step(kTraining);
  const Stats learned = group_.stats();
  EXPECT_EQ(learned.peak_reserved_bytes, 8 * kMiB);
  EXPECT_EQ(learned.slabs, 1);
  workload_.Step(kTraining);
  EXPECT_EQ(group_.stats().daemon_calls, learned.daemon_calls);
  EXPECT_EQ(group_.stats().planned_acquires, 4);
  EXPECT_EQ(group_.plan().size(), 4);
}

TEST_F(Placement, ASuspensionGivesBackEverySlabAndKeepsThePlan) {
  workload_.Step(kTraining);
  group_.Suspend();
  EXPECT_EQ(group_.stats().reserved_bytes, 0);
  EXPECT_THROW(group_.Acquire(1), Error);
  group_.Resume();
  workload_.Step(kTraining);
  EXPECT_EQ(group_.stats().reserved_bytes, 8 * kMiB);
  EXPECT_EQ(group_.stats().planned_acquires, 4);
}

TEST_F(Placement, AShorterStepKeepsToThePlan) {
  workload_.Step(kTraining);
  workload_.Step({{0, 3 * kMiB}, {0, 0}});
  workload_.Step({});
  EXPECT_EQ(group_.stats().departures, 0);
  EXPECT_EQ(group_.stats().plans, 1);
}

TEST_F(Placement, ALongerStepJoinsThePlanInTheSameSlab) {
  Calls twice = kTraining;
  twice.insert(twice.end(), kTraining.begin(), kTraining.end());
  workload_.Step(kTraining);
  const std::uint64_t calls = group_.stats().daemon_calls;
  ExpectToSettle({twice, kTraining}, 8 * kMiB);
  EXPECT_EQ(group_.stats().daemon_calls, calls);
}

TEST_F(Placement, TwoKindsOfStepInTurnShareOneSlab) {
  ExpectToSettle({kTraining, kOther}, 12 * kMiB);
  EXPECT_EQ(group_.stats().plans, 2);
}

TEST_F(Placement, ALateReleaseJoinsThePlan) {
  const Calls late = {{0, 3 * kMiB}, {1, 5 * kMiB}, {2, 2 * kMiB}, {0, 0}, {1, 0}, {2, 0}};
  ExpectToSettle({kTraining, late}, 10 * kMiB);
}

TEST_F(Placement, ABufferThatStaysKeepsItsSlabAndStaysOutOfThePlan) {
  const Buffer kept = group_.Acquire(3 * kMiB);
  ExpectToSettle({kTraining}, 11 * kMiB);
  EXPECT_EQ(group_.stats().planned_bytes, 8 * kMiB);
  EXPECT_EQ(group_.stats().plans, 1);
}

TEST_F(Placement, ABufferHandedToEachNextStepJoinsThePlan) {
  Calls step = kTraining;
  step.insert(step.begin() + 1, {5, kMiB});
  ExpectToSettle({step}, 9 * kMiB);
  EXPECT_EQ(group_.stats().planned_bytes, 9 * kMiB);
}

TEST_F(Placement, ABufferHandedOnByOneKindOfStepToAnotherJoinsThePlan) {
  ExpectToSettle({{{5, kMiB}, {0, 2 * kMiB}, {0, 0}}, {{0, 3 * kMiB}, {0, 0}, {5, 0}}}, 4 * kMiB);
}

TEST_F(Placement, ABufferThatStaysGetsNoSlotThoughOthersOfItsSizeDo) {
  std::vector<Buffer> kept(4);
  for (Buffer& buffer : kept) buffer = group_.Acquire(kMiB);
  ExpectToSettle({{{5, kMiB}}}, 5 * kMiB);
  EXPECT_EQ(group_.stats().planned_bytes, kMiB);
}

// Variables that are rebound in each step or in some, and queues of the last few buffers.
TEST(CarriedBuffers, OfAnyLoopThatRepeatsAreAllPlannedInTheEnd) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    struct Variable {
      std::uint64_t size;
      std::size_t keeps;
      std::size_t period;
      std::deque<Buffer> buffers;
    };
    Group group = Group::DryRun(kPage);
    std::deque<Variable> variables(1 + random() % 4);
    for (Variable& variable : variables) {
      variable.size = (1 + random() % 3) * kMiB;
      variable.keeps = random() % 4;
      variable.period = 1 + random() % 3;
    }
    const auto run = [&](std::size_t steps) {
      for (std::size_t step = 0; step < steps; ++step) {
        for (Variable& variable : variables) {
          if (step % variable.period != 0) continue;
          Buffer buffer = group.Acquire(variable.size);
          for (const Variable& other : variables) {
            for (const Buffer& live : other.buffers) {
              EXPECT_TRUE(live.slab() != buffer.slab() ||
                          live.offset() >= buffer.offset() + buffer.size() ||
                          buffer.offset() >= live.offset() + live.size());
            }
          }
          variable.buffers.push_back(std::move(buffer));
          if (variable.buffers.size() > variable.keeps) variable.buffers.pop_front();
        }
        group.MarkStep();
      }
      return group.stats();
    };
    const Stats before = run(240);
    const Stats after = run(60);
    EXPECT_EQ(after.daemon_calls, before.daemon_calls);
    EXPECT_EQ(after.planned_acquires - before.planned_acquires, after.acquires - before.acquires);
    EXPECT_EQ(after.slabs, 1);
  }
}

TEST_F(Placement, APlannedBufferThatStaysPinsItsSlabOnlyWhileItLives) {
  workload_.Step(kTraining);
  Buffer straggler = group_.Acquire(3 * kMiB);
  const std::uint64_t pinned = straggler.slab();
  group_.MarkStep();
  workload_.Step(kTraining);
  workload_.Step(kTraining);
  EXPECT_NE(workload_.places().back().first, pinned);
  straggler.Release();
  ExpectToSettle({kTraining}, 8 * kMiB);
}

TEST_F(Placement, StepsThatNeverRepeatSoonStopCausingPlansAndCalls) {
  std::mt19937 random(1);
  for (int step = 0; step < 100; ++step) workload_.Step(RandomStep(random, kMiB));
  const Stats before = group_.stats();
  for (int step = 0; step < 1000; ++step) workload_.Step(RandomStep(random, kMiB));
  EXPECT_EQ(group_.stats().plans, before.plans);
  EXPECT_LE(group_.stats().daemon_calls - before.daemon_calls, 3);
}

TEST_F(Placement, MoreKindsThanThePlanHoldsReplanEverMoreRarely) {
  std::mt19937 random(2);
  std::vector<Calls> kinds(40);
  for (Calls& kind : kinds) kind = RandomStep(random, kMiB);
  for (int step = 0; step < 4000; ++step) workload_.Step(kinds[step % kinds.size()]);
  EXPECT_LE(group_.stats().plans, 16);
}

TEST_F(Placement, TrimGivesEverythingBackAndLearnsAnew) {
  workload_.Step(kOther);
  group_.Trim();
  EXPECT_EQ(group_.stats().reserved_bytes, 0);
  ExpectToSettle({kTraining}, 8 * kMiB);
}

TEST_F(Placement, AReservedSlabServesAnyOrderWithNoCalls) {
  group_.Reserve(16 * kMiB);
  std::mt19937 random(3);
  for (int step = 0; step < 50; ++step) workload_.Step(RandomStep(random, kMiB));
  EXPECT_EQ(group_.stats().daemon_calls, 1);
  const Buffer too_large = group_.Acquire(17 * kMiB);
  EXPECT_EQ(group_.stats().departures, 1);
}

TEST(UnmarkedWorkload, SoonStopsCallingTheDaemon) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    Group group = Group::DryRun(seed % 2 == 0 ? kPage : 2 * kMiB);
    Workload workload(group);
    std::mt19937 random(seed);
    const auto run = [&](int batches) {
      for (int i = 0; i < batches; ++i) workload.Run(RandomStep(random, 64 * kMiB, 3));
      return group.stats();
    };
    const Stats early = run(50);
    const Stats late = run(1000);
    EXPECT_LE(late.daemon_calls - early.daemon_calls, 4);
    EXPECT_LE(late.peak_reserved_bytes, 2 * late.peak_live_bytes);
  }
}

TEST(AnySequence, NeverOverlapsLiveBuffers) {
  std::uint64_t planned = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Group group = Group::DryRun(kPage);
    RunIrregularly(group, seed, 60);
    planned += group.stats().planned_acquires;
    group.Trim();
    EXPECT_EQ(group.stats().reserved_bytes, 0);
  }
  EXPECT_GT(planned, 5000) << "the sequences must exercise plans too";
}

}  // namespace
}  // namespace commpool::testing
