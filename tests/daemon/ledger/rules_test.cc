// What operators decide: quotas, limits and drains, and the limits on each tenant.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::HasSubstr;

using Quotas = LedgerTest;

TEST_F(Quotas, BindAllOfATenantsSessionsInOnePoolAndNobodyElse) {
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  Take(alice_, 20);
  const LeaseId over = Ask(Want(also_alice_, 20));
  EXPECT_EQ(Refused(over), Code::kOutOfMemory);
  EXPECT_THAT(Message(over), HasSubstr("uid:1 holds 20.0 MiB of its quota of 30.0 MiB"));
  Take(also_alice_, 10);
  Take(also_alice_, 60, kGpu0);
  Take(bob_, 50);
}

TEST_F(Quotas, CountClaimsAndNamedBuffers) {
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  Claim(alice_, 20);
  Create(alice_, "weights", Kind::kBuffer, 10);
  EXPECT_EQ(Refused(Ask(Want(also_alice_, 1))), Code::kOutOfMemory);
}

TEST_F(Quotas, OfATenantWinOverThatOfEachAndLiveOnesOverTheConfigs) {
  LedgerOptions options = TestOptions();
  options.rules.quotas = {{{"host", "*"}, 10 * kMiB}, {{"host", "uid:1"}, 20 * kMiB}};
  ledger_.Configure(options);
  EXPECT_EQ(Refused(Claim(bob_, 11)), Code::kOutOfMemory);
  Take(alice_, 20);
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  Take(alice_, 5);
  ledger_.SetQuota(kHost, "uid:1", std::nullopt);
  EXPECT_EQ(Refused(Ask(Want(alice_, 1))), Code::kOutOfMemory);
  EXPECT_EQ(CodeOf([&] { ledger_.SetQuota(kHost, "uid:1", std::nullopt); }),
            Code::kFailedPrecondition);
}

TEST_F(Quotas, ForWhatCannotBeATenantAreRefused) {
  EXPECT_EQ(CodeOf([&] { ledger_.SetQuota(kHost, "alice", kMiB); }), Code::kInvalidArgument);
}

TEST_F(Quotas, WhenLoweredTakeNothingFromALiveProcess) {
  const LeaseId held = Take(alice_, 60);
  ledger_.SetQuota(kHost, "uid:1", 0);
  EXPECT_EQ(State(held), LeaseState::kActive);
  EXPECT_EQ(Refused(Ask(Want(alice_, 1))), Code::kOutOfMemory);
}

TEST_F(Quotas, WhenLoweredStillLetAClaimBecomeItsSlab) {
  SessionRequest request = Want(alice_, 60);
  request.claim = Claim(alice_, 60);
  ledger_.SetQuota(kHost, "uid:1", 10 * kMiB);
  EXPECT_EQ(State(Ask(request)), LeaseState::kActive);
  EXPECT_EQ(LeasedMiB(), 60);
}

TEST_F(Quotas, AndLimitsWhenLoweredStillAllowATradeThatDoesNotGrow) {
  SessionRequest request = Want(alice_, 50);
  request.trade = {{Take(alice_, 30)}, {Take(alice_, 30)}};
  LedgerOptions options = TestOptions();
  options.pools[0].limit = 20 * kMiB;
  ledger_.Configure(options);
  ledger_.SetQuota(kHost, "uid:1", 10 * kMiB);
  request.trade = {{Ask(request)}};
  ASSERT_EQ(State(request.trade[0].lease), LeaseState::kActive);
  request.size = 51 * kMiB;
  EXPECT_EQ(Refused(Ask(request)), Code::kOutOfMemory);
}

TEST_F(Quotas, WhenRaisedLetAWaiterIn) {
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  Take(alice_, 20);
  const LeaseId waiter = Wait(also_alice_, 20);
  ASSERT_TRUE(Waits(waiter));
  ledger_.SetQuota(kHost, "uid:1", 40 * kMiB);
  FinishWork();
  EXPECT_EQ(State(waiter), LeaseState::kActive);
}

TEST_F(Quotas, FailAtOnceARequestThatCouldNeverFit) {
  Take(bob_, 80);
  const LeaseId waiter = Wait(alice_, 40);
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  Collect();
  EXPECT_THAT(Message(waiter), HasSubstr("more than the quota of tenant uid:1, 30.0 MiB"));
  EXPECT_EQ(Refused(Wait(alice_, 40)), Code::kOutOfMemory);
}

TEST_F(Quotas, HoldUpOnlyTheTenantThatIsAtOne) {
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  const LeaseId held = Take(alice_, 10);
  const LeaseId large = Wait(also_alice_, 25);
  const LeaseId small = Claim(also_alice_, 10, 5s);
  Take(bob_, 40);
  EXPECT_TRUE(Waits(small));
  Give(alice_, held);
  FinishWork();
  EXPECT_EQ(State(large), LeaseState::kActive);
  EXPECT_TRUE(Waits(small));
}

TEST_F(Quotas, TimeoutNamesTheTenantsOwnHolders) {
  ledger_.SetQuota(kHost, "uid:1", 30 * kMiB);
  Take(alice_, 20);
  Take(bob_, 40);
  const LeaseId waiter = Wait(also_alice_, 20);
  Pass(5s);
  EXPECT_EQ(Refused(waiter), Code::kTimeout);
  EXPECT_THAT(Message(waiter), AllOf(HasSubstr("pid 101"), Not(HasSubstr("pid 201"))));
}

using PoolDrain = LedgerTest;

TEST_F(PoolDrain, CordonTurnsAwayNewcomersAndWaitersButLetsHoldersGrow) {
  const LeaseId held = Take(alice_, 60);
  const LeaseId waiter = Wait(bob_, 40);
  ledger_.SetState(kHost, PoolState::kCordoned);
  EXPECT_EQ(Refused(Ask(Want(bob_, 1))), Code::kUnavailable);
  EXPECT_EQ(Refused(waiter), Code::kUnavailable);
  EXPECT_EQ(State(held), LeaseState::kActive);
  Take(alice_, 10);
  Take(bob_, 10, kGpu0);
}

TEST_F(PoolDrain, CordonKeepsNoSlabWarm) {
  const LeaseId held = Take(alice_, 10);
  Give(alice_, Take(alice_, 20));
  ledger_.SetState(kHost, PoolState::kCordoned);
  Give(alice_, held);
  FinishWork();
  EXPECT_EQ(IdleMiB(), 0);
}

TEST_F(PoolDrain, ClosingRevokesEverythingAndTakesNothingFromTheLive) {
  const LeaseId held = Take(alice_, 10);
  const LeaseId claim = Claim(bob_, 10);
  const LeaseId unheld = Publish(bob_, "weights");
  Give(bob_, unheld);
  const LeaseId being_made = ledger_.Request(Want(also_alice_, 10));
  ledger_.SetState(kHost, PoolState::kClosed);
  FinishWork();
  EXPECT_EQ(State(held), LeaseState::kRevoked);
  EXPECT_EQ(State(claim), LeaseState::kRevoked);
  EXPECT_EQ(State(unheld), std::nullopt);
  EXPECT_EQ(Refused(being_made), Code::kUnavailable);
  EXPECT_EQ(Refused(Ask(Want(alice_, 1))), Code::kUnavailable);
  EXPECT_EQ(LeasedMiB() + IdleMiB(), 20);
}

TEST_F(PoolDrain, CanBeUndone) {
  ledger_.SetState(kHost, PoolState::kClosed);
  ledger_.SetState(kHost, PoolState::kOpen);
  EXPECT_EQ(State(Ask(Want(alice_, 1))), LeaseState::kActive);
}

class TenantLimits : public LedgerTest {
 protected:
  void Limit(const Limits& limits) {
    LedgerOptions options = TestOptions();
    options.limits = limits;
    ledger_.Configure(options);
  }
};

TEST_F(TenantLimits, OnSessionsLeaveOtherTenantsTheirs) {
  Limit({.sessions = 2});
  const auto connect = [&] { ledger_.OpenSession({103, "uid:1"}); };
  EXPECT_THAT(connect, testing::ThrowsMessage<Failure>(HasSubstr("limits.sessions")));
  ledger_.OpenSession({202, "uid:2"});
  Kill(alice_);
  connect();
}

TEST_F(TenantLimits, OnLeasesCountClaimsAndOpenedBuffers) {
  Limit({.leases = 3});
  Publish(alice_, "weights");
  const LeaseId claim = Claim(alice_, 1);
  Open(also_alice_, "weights");
  EXPECT_THAT(Message(Ask(Want(alice_, 1))), HasSubstr("limits.leases"));
  Take(bob_, 1);
  Give(alice_, claim);
  Take(alice_, 1);
}

TEST_F(TenantLimits, OnFdsStopSlabsButNotClaims) {
  Limit({.fds = 3});
  Take(bob_, 1);
  EXPECT_THAT(Message(Ask(Want(bob_, 1))), HasSubstr("limit on open files"));
  EXPECT_EQ(State(Claim(bob_, 1)), LeaseState::kActive);
}

TEST_F(TenantLimits, OnTheTtlAreNamed) {
  Limit({.ttl = 19s});
  EXPECT_THAT([&] { Create(alice_, "weights"); },
              testing::ThrowsMessage<Failure>(HasSubstr("limits.ttl")));
}

}  // namespace
}  // namespace commpool::daemon
