// How a request finds room: the limit, waiting, trades and warm slabs.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

Failure DeviceFull() { return Failure(Code::kOutOfMemory, "the device is full"); }

using Limit = LedgerTest;

TEST_F(Limit, RefusalNamesWhoHoldsTheBytes) {
  Ask(SessionRequest{alice_, kHost, 30 * kMiB, {.name = "dp", .job = "rollout"}});
  Ask(SessionRequest{alice_, kHost, 30 * kMiB, {.name = "tp", .job = "rollout"}});
  Ask(OperatorRequest{kHost, 10 * kMiB, "uid:0", "by\nhand", 3s});
  EXPECT_EQ(Message(Ask(Want(bob_, 24))),
            "cannot lease 24.0 MiB on host: 70.0 MiB of 80.0 MiB are held, most by job rollout "
            "(pid 101, 60.0 MiB), then lease by\\nhand (10.0 MiB). Pass timeout= to wait, or raise "
            "the limit.");
}

TEST_F(Limit, SlabThatIsBeingCreatedIsAlreadyCharged) {
  ledger_.Request(Want(alice_, 60));
  const LeaseId loser = ledger_.Request(Want(bob_, 60));
  Collect();
  EXPECT_THAT(Message(loser), HasSubstr("pid 101"));
}

TEST_F(Limit, RequestThatNeedsOnlyAFreeWaitsForItWithoutATimeout) {
  Take(alice_, 60);
  Kill(alice_);
  const LeaseId id = ledger_.Request(Want(bob_, 70));
  Pass(5s);
  EXPECT_THAT(creates_, IsEmpty());
  EXPECT_EQ(Refused(Ask(Want(also_alice_, 20))), Code::kOutOfMemory);  // The room is promised.
  EXPECT_EQ(State(id), LeaseState::kActive);
}

TEST_F(Limit, FailedCreationIsRefunded) {
  const LeaseId id = ledger_.Request(Want(alice_, 60, kGpu0));
  FinishCreate(DeviceFull());
  EXPECT_EQ(Refused(id), Code::kOutOfMemory);
  EXPECT_THAT(Message(id), HasSubstr("the device is full"));
  EXPECT_EQ(LeasedMiB(kGpu0), 0);
}

using Waiting = LedgerTest;

TEST_F(Waiting, SmallRequestDoesNotPassALargeOne) {
  const LeaseId held = Take(alice_, 60);
  const LeaseId large = Wait(bob_, 75);
  const LeaseId small = Wait(also_alice_, 10);
  EXPECT_THAT(Message(Wait(also_alice_, 10, 0s)), HasSubstr("an earlier request is waiting"));
  Give(alice_, held);
  FinishWork();
  EXPECT_EQ(State(large), LeaseState::kActive);
  EXPECT_EQ(State(small), std::nullopt);
  Give(bob_, large);
  FinishWork();
  EXPECT_EQ(State(small), LeaseState::kActive);
}

TEST_F(Waiting, TimeoutNamesTheHolderAndLetsTheNextOneIn) {
  Take(alice_, 60);
  const LeaseId large = Wait(bob_, 75, 1s);
  const LeaseId small = Wait(also_alice_, 10, 1s);
  Pass(999ms);
  EXPECT_EQ(Refused(large), std::nullopt);
  Pass(1ms);
  FinishWork();
  EXPECT_EQ(Refused(large), Code::kTimeout);
  EXPECT_THAT(Message(large), HasSubstr("group dp (pid 101, 60.0 MiB)"));
  EXPECT_EQ(State(small), LeaseState::kActive);
}

TEST_F(Waiting, RequestThatCouldNeverFitFailsAtOnce) {
  EXPECT_EQ(Refused(Wait(alice_, 81)), Code::kOutOfMemory);
}

TEST_F(Waiting, DeadWaiterGetsNothing) {
  const LeaseId held = Take(alice_, 60);
  Wait(bob_, 70);
  Kill(bob_);
  Give(alice_, held);
  FinishWork();
  EXPECT_EQ(LeasedMiB(), 0);
}

TEST_F(Waiting, HolderGrowsAtOnceOrFails) {
  Take(alice_, 60);
  Wait(bob_, 70);
  EXPECT_EQ(State(Wait(alice_, 10)), LeaseState::kActive);
  EXPECT_EQ(Refused(Wait(alice_, 20)), Code::kOutOfMemory);
}

TEST_F(Waiting, IsBoundedForEachTenant) {
  Take(alice_, 80);
  for (int i = 0; i < Limits().waiters; ++i) Wait(bob_, 1);
  EXPECT_THAT(refusals_, IsEmpty());
  EXPECT_THAT(Message(Wait(bob_, 1)), HasSubstr("limit of 4096 waiting requests"));
}

class Trade : public LedgerTest {
 protected:
  LeaseId TradeFor(LeaseId old, Bytes mebibytes) {
    SessionRequest request = Want(alice_, mebibytes);
    request.trade = {{old}};
    return Ask(request);
  }
};

TEST_F(Trade, KeepsItsRoomFromWaiters) {
  const LeaseId old = Take(alice_, 60);
  const LeaseId waiter = Wait(bob_, 30);
  EXPECT_EQ(State(TradeFor(old, 70)), LeaseState::kActive);
  EXPECT_EQ(State(waiter), std::nullopt);
}

TEST_F(Trade, EndsTheOldLeaseEvenIfTheNewOneFindsNoRoom) {
  const LeaseId old = Take(alice_, 60);
  EXPECT_EQ(Refused(TradeFor(old, 90)), Code::kOutOfMemory);
  EXPECT_EQ(State(old), std::nullopt);
}

TEST_F(Trade, LeavesNoOldSlabBesideTheNewOne) {
  const LeaseId larger = TradeFor(Take(alice_, 10), 20);
  EXPECT_EQ(IdleMiB(), 0);
  const SlabId slab = SlabOf(larger);
  EXPECT_EQ(SlabOf(TradeFor(larger, 20)), slab);
}

class Warm : public LedgerTest {
 protected:
  using LedgerTest::LedgerTest;

  SlabId LeaveWarm(Bytes mebibytes, PoolId pool = kHost) {
    const LeaseId id = Take(alice_, mebibytes, pool);
    const SlabId slab = SlabOf(id);
    Give(alice_, id);
    return slab;
  }
};

TEST_F(Warm, SlabGoesToTheSameTenantWithinTheCall) {
  const SlabId slab = LeaveWarm(10);
  EXPECT_EQ(LeasedMiB(), 0);
  EXPECT_EQ(IdleMiB(), 10);
  EXPECT_EQ(SlabOf(ledger_.Request(Want(also_alice_, 10))), slab);
  EXPECT_EQ(IdleMiB(), 0);
}

TEST_F(Warm, SlabGoesToNoOtherTenantSizeOrOperator) {
  const SlabId slab = LeaveWarm(10);
  EXPECT_NE(SlabOf(Take(bob_, 10)), slab);
  EXPECT_NE(SlabOf(Take(alice_, 9)), slab);
  EXPECT_NE(SlabOf(Ask(OperatorRequest{kHost, 10 * kMiB, "uid:1", "", 3s})), slab);
}

TEST_F(Warm, SlabGoesToNoTenantWhoseNameSortsBeforeItsOwners) {
  const SlabId slab = LeaveWarm(10);
  EXPECT_NE(SlabOf(Take(ledger_.OpenSession({301, "uid:0"}), 10)), slab);
}

TEST_F(Warm, SlabIsFreedWhenItsTimeIsUp) {
  LeaveWarm(10);
  Pass(29s);
  EXPECT_THAT(frees_, IsEmpty());
  Pass(1s);
  FinishFree();
  EXPECT_EQ(IdleMiB(), 0);
}

TEST_F(Warm, OldestSlabsGiveWayAndNoMoreThanNeeded) {
  LeaveWarm(30);
  Pass(1s);
  LeaveWarm(20);
  Take(bob_, 50);
  EXPECT_EQ(IdleMiB(), 20);
}

TEST_F(Warm, SlabsGiveWayWhenTheDriverRunsOutOfMemory) {
  LeaveWarm(10, kGpu0);
  const LeaseId id = ledger_.Request(Want(bob_, 20, kGpu0));
  FinishCreate(DeviceFull());
  EXPECT_THAT(creates_, IsEmpty());
  FinishFree();
  FinishCreate();
  EXPECT_EQ(State(id), LeaseState::kActive);
}

TEST_F(Warm, CreationThatRacedWithAFreeIsTriedAgain) {
  Take(alice_, 10, kGpu0);
  Kill(alice_);
  const LeaseId id = ledger_.Request(Want(bob_, 20, kGpu0));
  FinishFree();
  FinishCreate(DeviceFull());
  FinishCreate();
  EXPECT_EQ(State(id), LeaseState::kActive);
}

TEST_F(Warm, SlabsAreGoneBeforeAClientIsToldToCreateOne) {
  LeaveWarm(10, kGpu0);
  SessionRequest request = Want(alice_, 10, kGpu0);
  request.origin = Origin::kClient;
  const LeaseId id = ledger_.Request(request);
  EXPECT_EQ(State(id), std::nullopt);
  FinishFree();
  EXPECT_EQ(State(id), LeaseState::kActive);
}

TEST_F(Warm, OnlyCleanUnregisteredUnrevokedSlabsOfTheDaemonAreKept) {
  Give(alice_, Take(alice_, 2, kGpu0), /*unclean=*/true);
  const LeaseId registered = Take(alice_, 4, kGpu0);
  ledger_.Register(alice_, registered, Registration::kSymmetric, {});
  const LeaseId revoked = Take(alice_, 6, kGpu0);
  ledger_.Revoke(revoked);
  const LeaseId granted = Ask(SessionRequest{alice_, kGpu0, 8 * kMiB, {}, Origin::kClient});
  const LeaseId by_hand = Ask(OperatorRequest{kGpu0, 10 * kMiB, "uid:1", "", 3s});
  Take(bob_, 12, kGpu0);

  for (const LeaseId id : {registered, revoked, granted}) Give(alice_, id);
  ledger_.Release(by_hand);
  ledger_.CloseSession(bob_, Cause::kReleased);
  FinishWork();
  EXPECT_EQ(LeasedMiB(kGpu0) + IdleMiB(kGpu0), 0);
}

TEST_F(Warm, SlabsAreBoundedInNumber) {
  std::vector<SlabReturn> slabs;
  while (slabs.size() < Pool::kMaxWarmSlabs + 5) {
    slabs.push_back({Ask(SessionRequest{alice_, kHost, 1})});
  }
  ledger_.Release(alice_, slabs);
  Collect();
  EXPECT_EQ(frees_.size(), 5);
}

class WarmForZero : public Warm {
 protected:
  WarmForZero() : Warm(0s) {}
};

TEST_F(WarmForZero, KeepsNothing) {
  LeaveWarm(10);
  EXPECT_EQ(frees_.size(), 1);
}

}  // namespace
}  // namespace commpool::daemon
