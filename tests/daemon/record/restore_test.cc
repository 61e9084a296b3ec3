// What a new daemon makes of the last one's ledger, which reaches it through the record's bytes.
#include "daemon/record/changes.h"
#include "daemon/record/record_format.h"
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// The fixture's ledger is the new daemon's, and `old_` is the last one's.
class Restore : public LedgerTest {
 protected:
  Restore() {
    for (const SessionId id : {alice_, also_alice_, bob_}) Kill(id);
  }

  template <typename Request>
  LeaseId Before(Request request) {
    const LeaseId id = old_.Request(std::move(request));
    for (const Effect& effect : old_.TakeEffects()) {
      if (const auto* create = std::get_if<CreateSlab>(&effect)) {
        old_.SlabCreated(create->pool, create->slab);
      }
    }
    old_.TakeEffects();
    return id;
  }

  LeaseId PublishBefore(const std::string& name, Kind kind = Kind::kBuffer) {
    const LeaseId id = Before(SessionRequest{
        .session = writer_, .pool = kHost, .size = kMiB, .kind = kind, .name = name, .ttl = 20s});
    old_.Publish(writer_, id, /*writable=*/false);
    return id;
  }

  Accounts Saved() const {
    return DecodeRecord(EncodeLedger(1, "boot", old_, [](SlabId) { return 0; })).accounts;
  }

  void Restart() { Restart(Saved()); }
  void Restart(const Accounts& accounts) {
    EXPECT_THAT(ledger_.Restore(accounts), IsEmpty());
    FinishWork();
  }

  SessionId HolderOf(LeaseId id) const { return ledger_.FindLease(id).holds.at(0).session; }
  SessionId Newcomer() { return ledger_.OpenSession({301, "uid:1", 0, 31}); }

  Ledger old_{TestOptions()};
  const SessionId writer_ = old_.OpenSession({101, "uid:1", 5, 11});
  const SessionId reader_ = old_.OpenSession({102, "uid:1", 6, 12});
};

TEST_F(Restore, ChargesAStoppedHolderBeforeAnythingIsGranted) {
  const LeaseId held = Before(Want(writer_, 60));
  old_.Advance(Time(60s));
  Restart();
  EXPECT_EQ(Refused(Ask(Want(Newcomer(), 30))), Code::kOutOfMemory);
  EXPECT_EQ(ledger_.sessions().at(HolderOf(held)).process.start_time, 5);
  Pass(9s);
  EXPECT_EQ(State(held), LeaseState::kActive);
  Pass(60s);
  EXPECT_EQ(State(held), LeaseState::kExpired);
}

TEST_F(Restore, KeepsASoleTurnSole) {
  SessionRequest turn{
      .session = writer_, .pool = kGpu0, .size = kMiB, .kind = Kind::kPromise, .sole = true};
  Before(turn);
  Restart();
  turn.session = Newcomer();
  turn.timeout = 5s;
  EXPECT_TRUE(Waits(Ask(turn)));
}

TEST_F(Restore, ChargesLeasesThatNoLongerFit) {
  Before(Want(writer_, 60));
  LedgerOptions options = TestOptions();
  options.pools[0].limit = 10 * kMiB;
  ledger_.Configure(options);
  Restart();
  EXPECT_EQ(LeasedMiB(), 60);
}

TEST_F(Restore, NeverReusesAnIdOrASlab) {
  const LeaseId held = Before(Want(writer_, 10));
  const LeaseId ended = Before(Want(writer_, 10));
  old_.Release(writer_, std::vector<SlabReturn>{{ended}});
  Restart();
  const SessionId holder = HolderOf(held);
  Give(holder, held);
  FinishWork();
  EXPECT_EQ(IdleMiB(), 0);
  EXPECT_GT(Take(holder, 10), ended);
}

TEST_F(Restore, KeepsRulesAndRevocations) {
  const LeaseId revoked = Before(Want(writer_, 10));
  old_.Revoke(revoked);
  old_.SetQuota(kHost, "uid:1", 20 * kMiB);
  old_.SetShare("uid:1", "uid:2", true);
  old_.SetState(kGpu0, PoolState::kCordoned);
  Restart();
  EXPECT_EQ(ledger_.policy().live, old_.policy().live);
  EXPECT_THAT(ledger_.sessions().at(HolderOf(revoked)).revoked, ElementsAre(revoked));
}

TEST_F(Restore, FinishesADrainThatAKillCutShort) {
  const LeaseId held = Before(Want(writer_, 10));
  Accounts accounts = Saved();
  accounts.rules.states["host"] = PoolState::kClosed;
  Restart(accounts);
  EXPECT_EQ(State(held), LeaseState::kRevoked);
}

TEST_F(Restore, KeepsADeadRanksSlabDrainingUntilItsPeerLetsGo) {
  const LeaseId dead = Before(Want(writer_, 10, kGpu0));
  const LeaseId peer = Before(Want(reader_, 10, kGpu1));
  old_.Register(writer_, dead, Registration::kLocal, {});
  old_.Register(reader_, peer, Registration::kLocal, {});
  old_.CloseSession(writer_, Cause::kHolderDied);
  Restart();
  EXPECT_EQ(State(dead), LeaseState::kDraining);
  Give(HolderOf(peer), peer);
  EXPECT_EQ(State(dead), std::nullopt);
}

TEST_F(Restore, KeepsAnAbandonedSlabDrainingUntilItsOwnHolderLetsGo) {
  const LeaseId lease = Before(Want(writer_, 10, kGpu0));
  EXPECT_EQ(CodeOf([&] { old_.Abandon(writer_, lease); }), Code::kFailedPrecondition);
  old_.Register(writer_, lease, Registration::kLocal, {});
  old_.Abandon(writer_, lease);
  Restart();
  EXPECT_EQ(State(lease), LeaseState::kDraining);
  Give(HolderOf(lease), lease, /*unclean=*/true);
  EXPECT_EQ(State(lease), std::nullopt);
}

TEST_F(Restore, KeepsAnUnheldBufferOnlyIfItsFdWasStored) {
  const LeaseId stored = PublishBefore("stored");
  const LeaseId lost = PublishBefore("lost");
  old_.CloseSession(writer_, Cause::kReleased);
  Accounts accounts = Saved();
  accounts.leases.at(stored).lease.has_slab = true;
  Restart(accounts);
  EXPECT_EQ(State(lost), std::nullopt);
  EXPECT_EQ(events_.back().cause, Cause::kLost);
  EXPECT_EQ(OpenedBy(Open(Newcomer(), "stored")), stored);
}

TEST_F(Restore, HasAReaderWaitUntilAHolderHandsTheSlabBack) {
  const LeaseId buffer = PublishBefore("weights");
  Restart();
  const LeaseId reader = Open(Newcomer(), "weights");
  EXPECT_TRUE(Waits(reader));
  ledger_.Deposit(HolderOf(buffer), buffer);
  EXPECT_EQ(OpenedBy(reader), buffer);
}

TEST_F(Restore, TellsThatReaderIfTheLastHolderDiesFirst) {
  const LeaseId buffer = PublishBefore("weights");
  Restart();
  const LeaseId reader = Open(Newcomer(), "weights");
  Kill(HolderOf(buffer));
  EXPECT_THAT(Message(reader), ::testing::HasSubstr("lost in a restart"));
  EXPECT_EQ(LeasedMiB(), 0);
}

TEST_F(Restore, KeepsEveryHoldOfABufferThatWasOpenedTwice) {
  const LeaseId buffer = PublishBefore("weights");
  for (int i = 0; i < 2; ++i) Before(OpenRequest{reader_, kHost, "weights"});
  old_.CloseSession(writer_, Cause::kHolderDied);
  Restart();
  Give(HolderOf(buffer), buffer);
  EXPECT_EQ(State(buffer), LeaseState::kActive);
  Give(HolderOf(buffer), buffer);
  EXPECT_EQ(State(buffer), std::nullopt);
}

TEST_F(Restore, OpensAHandOffOnlyOnceItIsPublishedAgain) {
  const LeaseId buckets = PublishBefore("policy", Kind::kHandoff);
  Restart();
  ledger_.Deposit(HolderOf(buckets), buckets);
  const LeaseId reader = Open(Newcomer(), "policy", 5s, OpenMode::kReceive);
  EXPECT_TRUE(Waits(reader));
  ledger_.Publish(HolderOf(buckets), buckets, /*writable=*/false);
  EXPECT_EQ(OpenedBy(reader), buckets);
}

TEST_F(Restore, GivesANameToOneOfTwoLeasesThatClaimIt) {
  const LeaseId first = PublishBefore("weights");
  const LeaseId second = PublishBefore("other");
  Accounts accounts = Saved();
  accounts.leases.at(second).lease.name = "weights";
  Restart(accounts);
  EXPECT_TRUE(ledger_.FindLease(first).published());
  EXPECT_EQ(ledger_.FindLease(second).naming, Naming::kNone);
}

TEST_F(Restore, LeavesOutOnlyTheLeasesThatMakeNoSense) {
  const LeaseId sound = Before(Want(writer_, 10));
  const LeaseId of_no_pool = Before(Want(writer_, 10));
  const LeaseId of_nobody = Before(Want(writer_, 10));
  const LeaseId revoked_but_named = PublishBefore("weights");
  Accounts accounts = Saved();
  accounts.leases.at(revoked_but_named).lease.state = LeaseState::kRevoked;
  accounts.leases.at(of_no_pool).pool = "GPU-9";
  accounts.leases.at(of_nobody).holds.clear();
  EXPECT_THAT(ledger_.Restore(accounts), ElementsAre(of_no_pool, of_nobody, revoked_but_named));
  EXPECT_EQ(State(sound), LeaseState::kActive);
}

}  // namespace
}  // namespace commpool::daemon
