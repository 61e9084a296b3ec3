// What each event does to a lease.
#include "daemon/ledger/awake_clock.h"
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;

using Leases = LedgerTest;

TEST_F(Leases, SizeIsRoundedUpToTheGranularity) {
  EXPECT_EQ(ledger_.FindLease(Take(alice_, 3, kGpu0)).size, 4 * kMiB);
  EXPECT_EQ(LeasedMiB(kGpu0), 4);
}

TEST_F(Leases, BadRequestChangesNothingAndKeepsItsTrade) {
  const LeaseId held = Take(alice_, 10);
  const LeaseId bobs = Take(bob_, 10);
  const auto code = [&](Bytes size, Origin origin, std::vector<SlabReturn> trade) {
    return CodeOf([&] { Ask(SessionRequest{alice_, kHost, size, {}, origin, {}, trade}); });
  };
  EXPECT_EQ(code(0, Origin::kDaemon, {{held}}), Code::kInvalidArgument);
  EXPECT_EQ(code(~Bytes{0}, Origin::kDaemon, {{held}}), Code::kInvalidArgument);
  EXPECT_EQ(code(1, Origin::kClient, {{held}}), Code::kInvalidArgument);
  EXPECT_EQ(code(1, Origin::kDaemon, {{held}, {held}}), Code::kInvalidArgument);
  EXPECT_EQ(code(1, Origin::kDaemon, {{held}, {bobs}}), Code::kNotFound);
  EXPECT_EQ(LeasedMiB(), 20);
  EXPECT_THAT(ledger_.TakeEffects(), IsEmpty());
}

TEST_F(Leases, ReleaseEndsAllOrNone) {
  const LeaseId first = Take(alice_, 10);
  const LeaseId second = Take(alice_, 10);
  Give(alice_, second);
  const std::vector<SlabReturn> both = {{first}, {second}};
  EXPECT_EQ(CodeOf([&] { ledger_.Release(alice_, both); }), Code::kNotFound);
  EXPECT_EQ(State(first), LeaseState::kActive);
}

TEST_F(Leases, AnotherSessionOfTheTenantCannotTouchALease) {
  const LeaseId id = Take(alice_, 10);
  EXPECT_EQ(CodeOf([&] { Give(also_alice_, id); }), Code::kNotFound);
  EXPECT_EQ(CodeOf([&] { ledger_.Deposit(also_alice_, id); }), Code::kNotFound);
  EXPECT_EQ(CodeOf([&] { ledger_.Register(also_alice_, id, Registration::kLocal, {}); }),
            Code::kNotFound);
}

TEST_F(Leases, LeaseWithNoProcessEndsAtItsTtlUnlessRenewed) {
  const LeaseId id = Ask(OperatorRequest{kHost, kMiB, "uid:0", "by-hand", 3s});
  Pass(2s);
  ledger_.Renew(id, std::nullopt);
  Pass(2999ms);
  EXPECT_EQ(ledger_.TtlRemaining(ledger_.FindLease(id)), 1ms);
  Pass(1ms);
  EXPECT_EQ(State(id), std::nullopt);
  EXPECT_EQ(frees_.size(), 1);
  EXPECT_EQ(CodeOf([&] { ledger_.Renew(id, std::nullopt); }), Code::kNotFound);
}

TEST_F(Leases, NameIsUniqueWithinATenantAndPoolWhileItsLeaseLasts) {
  const LeaseId id = Ask(OperatorRequest{kHost, kMiB, "uid:0", "x", 3s});
  EXPECT_EQ(CodeOf([&] { Ask(OperatorRequest{kHost, kMiB, "uid:0", "x", 3s}); }),
            Code::kAlreadyExists);
  EXPECT_TRUE(State(Ask(OperatorRequest{kGpu0, kMiB, "uid:0", "x", 3s})));
  EXPECT_TRUE(State(Ask(OperatorRequest{kHost, kMiB, "uid:7", "x", 3s})));
  ledger_.Release(id);
  EXPECT_TRUE(Refused(Ask(OperatorRequest{kHost, 81 * kMiB, "uid:0", "x", 3s})));
  EXPECT_TRUE(State(Ask(OperatorRequest{kHost, kMiB, "uid:0", "x", 3s})));
}

TEST_F(Leases, StoppedHolderKeepsItsBytesPastTheTtl) {
  const LeaseId id = Take(alice_, 60);
  Pass(1000s);
  EXPECT_EQ(State(id), LeaseState::kExpired);
  ledger_.Heartbeat(bob_);
  EXPECT_EQ(Refused(Ask(Want(bob_, 30))), Code::kOutOfMemory);
  ledger_.Heartbeat(alice_);
  Collect();
  EXPECT_EQ(State(id), LeaseState::kActive);
  EXPECT_THAT(events_, ElementsAre(Field(&Event::cause, Cause::kGranted),
                                   Field(&Event::cause, Cause::kTtlPassed),
                                   Field(&Event::cause, Cause::kResumed)));
}

TEST_F(Leases, ClosedSocketFencesUntilTheProcessDies) {
  const LeaseId id = Take(alice_, 60);
  EXPECT_TRUE(ledger_.Disconnect(alice_));
  EXPECT_FALSE(ledger_.Disconnect(bob_));
  EXPECT_EQ(State(id), LeaseState::kExpired);
  Kill(alice_);
  EXPECT_EQ(LeasedMiB(), 0);
}

TEST_F(Leases, DeadHoldersSlabIsChargedAsIdleUntilItIsDestroyed) {
  Take(alice_, 60);
  Kill(alice_);
  EXPECT_EQ(LeasedMiB(), 0);
  EXPECT_EQ(IdleMiB(), 60);
  FinishFree();
  EXPECT_EQ(IdleMiB(), 0);
}

TEST_F(Leases, SlabThatWasBeingMadeForADeadProcessIsFreed) {
  const LeaseId id = ledger_.Request(Want(alice_, 60));
  Kill(alice_);
  EXPECT_EQ(LeasedMiB(), 0);
  EXPECT_EQ(IdleMiB(), 60);
  EXPECT_THAT(frees_, IsEmpty());
  FinishCreate();
  FinishFree();
  EXPECT_EQ(State(id), std::nullopt);
  EXPECT_EQ(IdleMiB(), 0);
}

TEST_F(Leases, RevokedLeaseStaysChargedAndRevokedUntilItsHolderLetsGo) {
  const LeaseId id = Take(alice_, 60);
  EXPECT_EQ(ledger_.Revoke(id).state, LeaseState::kRevoked);
  Pass(11s);
  ledger_.Heartbeat(alice_);
  EXPECT_EQ(State(id), LeaseState::kRevoked);
  EXPECT_THAT(ledger_.sessions().at(alice_).revoked, ElementsAre(id));
  EXPECT_EQ(LeasedMiB(), 60);
  Give(alice_, id);
  EXPECT_THAT(ledger_.sessions().at(alice_).revoked, IsEmpty());
  EXPECT_EQ(LeasedMiB(), 0);
}

TEST_F(Leases, RevokingALeaseWithNoProcessEndsIt) {
  const LeaseId id = Ask(OperatorRequest{kHost, kMiB, "uid:0", "", 3s});
  EXPECT_EQ(ledger_.Revoke(id).state, LeaseState::kReleased);
  EXPECT_EQ(LeasedMiB(), 0);
}

TEST_F(Leases, OperatorCannotTakeMemoryFromALiveProcess) {
  const LeaseId id = Take(alice_, 60);
  Pass(11s);
  EXPECT_EQ(CodeOf([&] { ledger_.Release(id); }), Code::kFailedPrecondition);
  EXPECT_EQ(CodeOf([&] { ledger_.Renew(id, 1s); }), Code::kFailedPrecondition);
  EXPECT_EQ(LeasedMiB(), 60);
}

TEST_F(Leases, OnlyAGrantedSlabIsDepositedAndOnlyOnce) {
  SessionRequest request = Want(alice_, 10, kGpu0);
  request.origin = Origin::kClient;
  const LeaseId granted = ledger_.Request(request);
  Collect();
  EXPECT_THAT(creates_, IsEmpty());
  EXPECT_EQ(ledger_.Deposit(alice_, granted), SlabOf(granted));
  EXPECT_EQ(CodeOf([&] { ledger_.Deposit(alice_, granted); }), Code::kFailedPrecondition);
  EXPECT_EQ(CodeOf([&] { ledger_.Deposit(alice_, Take(alice_, 2)); }), Code::kFailedPrecondition);
}

class Draining : public LedgerTest {
 protected:
  LeaseId Registered(SessionId session, std::uint32_t rank, PoolId pool, std::uint64_t group = 7) {
    const LeaseId id =
        Ask(SessionRequest{session, pool, 20 * kMiB, {group, "dp", "train", rank, 3}});
    ledger_.Register(session, id, Registration::kLocal, {"world"});
    return id;
  }
};

TEST_F(Draining, DeadRanksSlabStaysChargedUntilItsPeersOnOtherGpusLetGo) {
  const LeaseId dead = Registered(alice_, 0, kGpu0);
  const LeaseId first = Registered(also_alice_, 1, kGpu1);
  const LeaseId second = Registered(also_alice_, 1, kGpu1);
  Kill(alice_);
  EXPECT_EQ(State(dead), LeaseState::kDraining);
  EXPECT_EQ(ledger_.pool(kGpu0).usage().draining, 20 * kMiB);
  EXPECT_THAT(Message(Ask(Want(bob_, 70, kGpu0))), HasSubstr("draining after pid 101"));
  EXPECT_EQ(CodeOf([&] { ledger_.Revoke(dead); }), Code::kFailedPrecondition);
  Give(also_alice_, first);
  EXPECT_EQ(State(dead), LeaseState::kDraining);
  Give(also_alice_, second);
  EXPECT_EQ(State(dead), std::nullopt);
  EXPECT_EQ(ledger_.pool(kGpu0).usage().draining, 0);
}

TEST_F(Draining, EndsWhenTheLastRankDies) {
  Registered(alice_, 0, kGpu0);
  Registered(also_alice_, 1, kGpu1);
  Kill(alice_);
  Kill(also_alice_);
  EXPECT_THAT(ledger_.leases(), IsEmpty());
}

TEST_F(Draining, FollowsAnUncleanReturnButNotACleanOne) {
  const LeaseId clean = Registered(alice_, 0, kGpu0);
  const LeaseId unclean = Registered(alice_, 0, kGpu0);
  Registered(also_alice_, 1, kGpu1);
  Give(alice_, clean);
  Give(alice_, unclean, /*unclean=*/true);
  EXPECT_EQ(State(clean), std::nullopt);
  EXPECT_EQ(State(unclean), LeaseState::kDraining);
}

TEST_F(Draining, DoesNotWaitForTheRanksOwnSlabs) {
  const LeaseId unclean = Registered(alice_, 0, kGpu0);
  Registered(alice_, 0, kGpu0);
  const LeaseId peers = Registered(also_alice_, 1, kGpu1);
  Give(alice_, unclean, /*unclean=*/true);
  Give(also_alice_, peers);
  EXPECT_EQ(State(unclean), std::nullopt);
}

TEST_F(Draining, IsNotHeldUpByOtherTenantsOtherGroupsOrUnregisteredSlabs) {
  const LeaseId dead = Registered(alice_, 0, kGpu0);
  Registered(bob_, 1, kGpu1);
  Registered(also_alice_, 1, kGpu1, /*group=*/8);
  Ask(SessionRequest{also_alice_, kGpu1, kMiB, {7, "dp", "train", 1, 3}});
  Kill(alice_);
  EXPECT_EQ(State(dead), std::nullopt);
}

TEST(AwakeClock, CountsAStallAsOneStep) {
  const AwakeClock::Real start;
  AwakeClock clock(start, 200ms);
  EXPECT_EQ(clock.Read(start + 50ms), Time(50ms));
  EXPECT_EQ(clock.Read(start + 60s), Time(250ms));
  EXPECT_EQ(clock.Read(start + 60s + 10ms), Time(260ms));
}

}  // namespace
}  // namespace commpool::daemon
