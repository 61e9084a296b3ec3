// Versions: drafts, which of them has the name, and what becomes of the one before.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::HasSubstr;

class Versions : public LedgerTest {
 protected:
  LeaseId Draft(SessionId session, std::int64_t number, Bytes mebibytes = 1,
                const std::string& space = {}) {
    return Ask(SessionRequest{.session = session,
                              .pool = kHost,
                              .size = mebibytes * kMiB,
                              .timeout = 5s,
                              .kind = Kind::kVersion,
                              .name = "policy",
                              .space = space,
                              .version = Version{number},
                              .ttl = 20s});
  }

  LeaseId Finish(SessionId session, LeaseId draft) {
    ledger_.Publish(session, draft, /*writable=*/false);
    Give(session, draft);
    return draft;
  }

  LeaseId Fetch(SessionId session, std::optional<Version> newer_than = {},
                const std::string& space = {}) {
    return Ask(OpenRequest{session, kHost, "policy", OpenMode::kFetch, 5s, space, newer_than});
  }
};

TEST_F(Versions, AWriterPassesForAHolderThatWaitsToFetch) {
  Claim(alice_, 40);
  Claim(bob_, 80, 5s);
  const LeaseId draft = Draft(also_alice_, 1);
  Fetch(alice_, {}, "another run");
  EXPECT_TRUE(Waits(draft));
  Fetch(alice_);
  EXPECT_EQ(State(draft), LeaseState::kActive);
}

TEST_F(Versions, ADraftTakesTheNameOnlyWhenItIsPublished) {
  const LeaseId first = Finish(alice_, Draft(alice_, 1));
  const LeaseId second = Draft(alice_, 2);
  EXPECT_EQ(OpenedBy(Fetch(also_alice_)), first);
  Finish(alice_, second);
  EXPECT_EQ(OpenedBy(Fetch(also_alice_)), second);
  EXPECT_EQ(State(first), LeaseState::kActive);
  Give(also_alice_, first);
  EXPECT_EQ(State(first), std::nullopt);
}

TEST_F(Versions, OfTwoDraftsTheOneThatEndsLastIsTheLatest) {
  const LeaseId slow = Draft(alice_, 1);
  Finish(also_alice_, Draft(also_alice_, 2));
  Finish(alice_, slow);
  EXPECT_EQ(OpenedBy(Fetch(also_alice_)), slow);
}

TEST_F(Versions, AReaderWaitsThroughADeadWriterAnOldNumberAndAnUnlink) {
  const LeaseId reader = Fetch(also_alice_, Version{5});
  const SessionId doomed = ledger_.OpenSession({103, "uid:1", 0, 4});
  Draft(doomed, 9);
  Kill(doomed);
  Finish(alice_, Draft(alice_, 5));
  ledger_.Unlink(alice_, kHost, "policy", std::nullopt);
  Collect();
  EXPECT_TRUE(Waits(reader));
  const LeaseId newer = Finish(alice_, Draft(alice_, 6));
  EXPECT_EQ(OpenedBy(reader), newer);
}

TEST_F(Versions, OnlyTheTenantJoinsADraftAndOnlyBeforeItIsPublished) {
  const LeaseId draft = Draft(alice_, 1);
  EXPECT_NE(CodeOf([&] { ledger_.Join(bob_, kHost, "policy", draft); }), std::nullopt);
  EXPECT_NE(CodeOf([&] { ledger_.Join(also_alice_, kHost, "other", draft); }), std::nullopt);
  EXPECT_EQ(ledger_.Join(also_alice_, kHost, "policy", draft).id, draft);
  Give(also_alice_, draft);
  Finish(alice_, draft);
  EXPECT_NE(CodeOf([&] { ledger_.Join(also_alice_, kHost, "policy", draft); }), std::nullopt);
}

TEST_F(Versions, AreApartByNamespaceAndByTenant) {
  const LeaseId plain = Finish(alice_, Draft(alice_, 1));
  const LeaseId spaced = Finish(alice_, Draft(alice_, 2, 1, "run"));
  EXPECT_EQ(OpenedBy(Fetch(also_alice_)), plain);
  EXPECT_EQ(OpenedBy(Fetch(also_alice_, {}, "run")), spaced);
  EXPECT_TRUE(Waits(Fetch(bob_)));
}

TEST_F(Versions, AReaderGetsNoOtherTenantsWhileOneFollowsAnother) {
  Finish(bob_, Draft(bob_, 9));
  Finish(alice_, Draft(alice_, 1));
  ledger_.SetShare("uid:1", "uid:2", true);
  const LeaseId reader = Fetch(also_alice_, Version{1});
  const LeaseId second = Finish(alice_, Draft(alice_, 2));
  EXPECT_EQ(OpenedBy(reader), second);
}

TEST_F(Versions, TheTtlCountsFromTheWritersEnd) {
  const LeaseId version = Draft(alice_, 1);
  ledger_.Publish(alice_, version, /*writable=*/false);
  ledger_.Advance(Time(100s));
  Kill(alice_);
  ledger_.Advance(Time(119s));
  Collect();
  EXPECT_EQ(State(version), LeaseState::kActive);
  ledger_.Advance(Time(120s));
  Collect();
  EXPECT_EQ(State(version), std::nullopt);
}

TEST_F(Versions, ADeadWritersVersionIsOnlyForProcessesThatRanBesideIt) {
  auto started_at = [&, pid = 300](std::uint64_t start) mutable {
    ++pid;
    return ledger_.OpenSession({pid, "uid:1", start, static_cast<std::uint64_t>(pid)});
  };
  const LeaseId version = Ask(SessionRequest{.session = alice_,
                                             .pool = kHost,
                                             .size = kMiB,
                                             .kind = Kind::kVersion,
                                             .name = "policy",
                                             .version = Version{.number = 500, .run_only = true},
                                             .ttl = 20s});
  ledger_.Publish(alice_, version, /*writable=*/false);
  ledger_.SetUptime(100);
  ledger_.Heartbeat(alice_);
  ledger_.SetUptime(200);
  const SessionId connected = started_at(110);
  Kill(alice_);
  EXPECT_EQ(OpenedBy(Fetch(connected)), version);
  EXPECT_EQ(OpenedBy(Fetch(started_at(99))), version);
  EXPECT_TRUE(Waits(Fetch(started_at(0))));
  const LeaseId next_run = Fetch(started_at(190));  // It started before the death was noticed.
  EXPECT_TRUE(Waits(next_run));
  const LeaseId first = Finish(also_alice_, Draft(also_alice_, 1));
  EXPECT_EQ(OpenedBy(next_run), first);
}

TEST_F(Versions, DoNotTakeTheNameOfABuffer) {
  Publish(alice_, "policy");
  EXPECT_EQ(CodeOf([&] { Draft(alice_, 1); }), Code::kAlreadyExists);
  EXPECT_THAT(Message(Fetch(alice_)), HasSubstr("has no versions"));
}

TEST_F(Versions, AWriterThatLacksRoomGoesOnWhenAReaderLetsGo) {
  const LeaseId first = Finish(alice_, Draft(alice_, 1, 30));
  Fetch(also_alice_);
  Finish(alice_, Draft(alice_, 2, 30));
  const LeaseId third = Draft(alice_, 3, 30);
  EXPECT_TRUE(Waits(third));
  Give(also_alice_, first);
  FinishWork();
  EXPECT_EQ(State(third), LeaseState::kActive);
}

}  // namespace
}  // namespace commpool::daemon
