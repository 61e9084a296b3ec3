#include "client/src/plan/buffer_allocator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace commpool::client {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class Allocator : public ::testing::Test {
 protected:
  static constexpr Bytes kPage = 4096;

  SlabUse NewSlab(Bytes size, Role role = Role::kRetired) {
    return {nullptr, SlabId{++slabs_}, size, role};
  }

  Allocation Acquire(Bytes size) {
    BufferAllocator::Choice choice = allocator_.Choose(size);
    if (choice.departs) allocator_.LendPlanSlab();
    while (!allocator_.FindRoom(choice)) allocator_.Add(NewSlab(size, Role::kDynamic));
    return allocator_.Commit(choice);
  }

  // Returns the plan's slab.
  SlabId LearnOneBuffer(Bytes size) {
    allocator_.Release(Acquire(size));
    EXPECT_TRUE(allocator_.EndStep().wants_plan);
    allocator_.Retire(allocator_.dynamic().Empty());
    for (const SlabId spent : Spent()) allocator_.Remove(spent);
    const SlabUse slab = NewSlab(size);
    allocator_.Follow(allocator_.learner().MakePlan(), slab);
    return slab.id;
  }

  std::vector<SlabId> Spent() const { return allocator_.Where(&SlabUse::spent); }

  bool bound_ = false;
  std::uint64_t slabs_ = 0;
  BufferAllocator allocator_{kPage, [this](const SlabUse&) { return bound_; }};
};

TEST_F(Allocator, AsksForASlabAndNeverMakesOne) {
  Allocation allocation{};
  EXPECT_FALSE(allocator_.TryAcquire(1, allocation));
  BufferAllocator::Choice choice = allocator_.Choose(1);
  EXPECT_FALSE(allocator_.FindRoom(choice));
  EXPECT_THAT(allocator_.slabs(), IsEmpty());
}

TEST_F(Allocator, LendsThePlansSlabToAStepThatDepartsUnlessItIsBound) {
  const SlabId plan = LearnOneBuffer(4 * kPage);
  const Allocation lent = Acquire(kPage);
  EXPECT_EQ(lent.in->id, plan);
  allocator_.Release(lent);
  allocator_.BeginStep();
  bound_ = true;
  EXPECT_NE(Acquire(kPage).in->id, plan);
}

TEST_F(Allocator, SaysThatARetiredSlabIsSpentOnlyOnceItIsEmpty) {
  const Allocation live = Acquire(2 * kPage);
  const SlabId slab = live.in->id;
  allocator_.Retire({slab});
  EXPECT_THAT(Spent(), IsEmpty());
  EXPECT_DEATH(allocator_.Remove(slab), "in use");
  allocator_.Release(live);
  EXPECT_TRUE(allocator_.sweep_due());
  EXPECT_THAT(Spent(), ElementsAre(slab));
}

TEST_F(Allocator, ForgetsAChoiceThatIsCancelled) {
  allocator_.Add(NewSlab(kPage, Role::kReserved));
  allocator_.Cancel(allocator_.Choose(kPage));
  EXPECT_FALSE(allocator_.Choose(kPage).departs);
  EXPECT_EQ(allocator_.counts().acquires, 0);
}

TEST_F(Allocator, FollowsItsPlanAgainInRestoredSlabs) {
  LearnOneBuffer(2 * kPage);
  const BufferAllocator::Layout layout = allocator_.RetireAll();
  const SlabUse slab = NewSlab(2 * kPage);
  allocator_.Restore(layout, {slab});
  EXPECT_EQ(Acquire(2 * kPage).in->id, slab.id);
  EXPECT_EQ(allocator_.counts().planned_acquires, 1);
}

TEST(ArenaCheck, ARangeThatIsGivenBackTwiceEndsTheProcess) {
  Arena arena;
  arena.Add(SlabId{1}, 4096);
  const Range range = arena.Take(512).value();
  arena.Give(range);
  EXPECT_DEATH(arena.Give(range), "given back twice");
}

}  // namespace
}  // namespace commpool::client
