#include "client/src/plan/plan.h"

#include <gtest/gtest.h>

#include "client/src/plan/dynamic_arena.h"
#include "client/src/plan/learner.h"

namespace commpool::client {
namespace {

TEST(Plan, ReusesTheBytesOfABufferOnlyOnceItIsGone) {
  Plan plan(std::vector<Step>{{{512, 0, 1}, {1024, 2, 3}}});
  EXPECT_EQ(plan.extent(), 1024);
  const Plan::NodeId first = plan.Next(512);
  plan.Enter(first);
  EXPECT_EQ(plan.Next(1024), Plan::kNone);
  plan.Leave(first);
  EXPECT_NE(plan.Next(1024), Plan::kNone);
  EXPECT_EQ(plan.Next(512), Plan::kNone);
}

TEST(Plan, KindsOfStepShareTheSlab) {
  const Step two_small = {{512, 0, 3}, {1024, 1, 2}};
  const Step one_large = {{512, 0, 1}, {2048, 2, 3}};
  Plan plan(std::vector{two_small, one_large});
  EXPECT_EQ(plan.extent(), 2048);
  const Plan::NodeId shared = plan.Next(512);
  plan.Enter(shared);
  EXPECT_NE(plan.Next(1024), Plan::kNone);
  plan.Leave(shared);
  EXPECT_NE(plan.Next(2048), Plan::kNone);
}

TEST(Recorder, LeavesOutABufferThatStaysUnlessOneIsHandedOnEachStep) {
  Recorder recorder;
  const Recorder::Serial kept = recorder.Acquire(512);
  recorder.Release(recorder.Acquire(1024), 1024);
  EXPECT_EQ(recorder.Recorded(), (Step{{1024, 1, 2}}));
  recorder.BeginStep();
  recorder.Acquire(512);
  recorder.Release(kept, 512);
  EXPECT_EQ(recorder.Recorded(), (Step{{512, 0, Use::kCarried}}));
}

TEST(Recorder, GivesUpOnAStepPastItsBound) {
  Recorder recorder;
  for (std::size_t i = 0; i < Recorder::kMaxBuffers; ++i)
    recorder.Release(recorder.Acquire(512), 512);
  EXPECT_EQ(recorder.Recorded()->size(), Recorder::kMaxBuffers);
  recorder.Release(recorder.Acquire(512), 512);
  EXPECT_EQ(recorder.Recorded(), std::nullopt);
  recorder.BeginStep();
  recorder.Release(recorder.Acquire(512), 512);
  EXPECT_EQ(recorder.Recorded()->size(), 1);
}

TEST(DynamicArena, KeepsASlabThatIsNeededAtAFixedPeriod) {
  DynamicArena arena(4096);
  std::uint64_t leases = 0;
  for (int step = 0; step < 1000; ++step) {
    if (step % 10 == 0) {
      std::optional<Range> range = arena.Take(8192);
      if (!range) {
        arena.Add(SlabId{++leases}, 8192);
        range = arena.Take(8192);
      }
      arena.Give(range.value());
    }
    for (const SlabId slab : arena.EndPlannedStep()) arena.Remove(slab);
  }
  EXPECT_EQ(leases, 4);
}

TEST(Learner, WaitsTwiceAsLongBeforeEachLaterPlan) {
  Learner learner;
  std::vector<int> planned_at;
  for (int step = 1; step <= 100; ++step) {
    learner.Invalidate();
    if (!learner.EndStep()) continue;
    learner.MakePlan();
    planned_at.push_back(step);
  }
  EXPECT_EQ(planned_at, (std::vector{1, 2, 3, 4, 5, 7, 11, 19, 35, 67}));
}

}  // namespace
}  // namespace commpool::client
