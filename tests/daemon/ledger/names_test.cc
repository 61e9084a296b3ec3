// Named leases: publishing, opening, unlinking, and who sees whose names.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::HasSubstr;

using Names = LedgerTest;

TEST_F(Names, OpenOnlyOncePublished) {
  const LeaseId early = Open(also_alice_, "weights", 5s);
  const LeaseId buffer = Create(alice_, "weights");
  EXPECT_THAT(Message(Open(also_alice_, "weights")), HasSubstr("(pid 101) has not published it"));
  EXPECT_TRUE(Waits(early));
  ledger_.Publish(alice_, buffer, /*writable=*/false);
  EXPECT_EQ(OpenedBy(early), buffer);
}

TEST_F(Names, OneSessionCanOpenOneBufferOnlySoManyTimes) {
  const LeaseId buffer = Publish(alice_, "weights");
  for (std::uint32_t i = 0; i < Ledger::kMaxOpens; ++i) {
    ledger_.Request(OpenRequest{also_alice_, kHost, "weights"});
    ledger_.TakeEffects();
  }
  EXPECT_THAT(Message(Open(also_alice_, "weights")), HasSubstr("at most 65536 times"));
  Give(also_alice_, buffer);
  EXPECT_EQ(OpenedBy(Open(also_alice_, "weights")), buffer);
}

TEST_F(Names, ThatNeverComeTimeOut) {
  const LeaseId reader = Open(alice_, "weights", 5s);
  Pass(5s);
  EXPECT_EQ(Refused(reader), Code::kTimeout);
  EXPECT_THAT(Message(reader), HasSubstr("has published nothing of that name"));
}

TEST_F(Names, AreTakenFromTheRequestOnAndFreeAgainIfItIsRefused) {
  Take(bob_, 80);
  Create(alice_, "weights");
  EXPECT_EQ(CodeOf([&] { Create(also_alice_, "weights"); }), Code::kAlreadyExists);
  Pass(5s);
  EXPECT_TRUE(Waits(Create(also_alice_, "weights")));
}

TEST_F(Names, DataOutlivesItsWriterUntilTheTtl) {
  const LeaseId buffer = Publish(alice_, "weights");
  Kill(alice_);
  Pass(19s);
  EXPECT_EQ(State(buffer), LeaseState::kActive);
  Pass(1s);
  EXPECT_EQ(State(buffer), std::nullopt);
}

TEST_F(Names, DataOutlivesTheTtlWhileAnyoneHasItOpen) {
  const LeaseId buffer = Publish(alice_, "weights");
  Open(also_alice_, "weights");
  Give(alice_, buffer);
  Pass(20s);
  EXPECT_EQ(Refused(Open(alice_, "weights")), Code::kNotFound);
  EXPECT_EQ(LeasedMiB(), 1);
  Give(also_alice_, buffer);
  EXPECT_EQ(LeasedMiB(), 0);
}

TEST_F(Names, WriterThatDiesBeforePublishingLeavesNothingAndItsReadersAreTold) {
  Create(alice_, "weights");
  const LeaseId reader = Open(also_alice_, "weights", 5s);
  Kill(alice_);
  FinishWork();
  EXPECT_THAT(Message(reader), HasSubstr("its writer (pid 101) died before publishing it"));
  EXPECT_EQ(LeasedMiB() + IdleMiB(), 0);
}

TEST_F(Names, ReleasingTwiceNeverHarmsAnotherHolder) {
  const LeaseId buffer = Publish(alice_, "weights");
  Open(also_alice_, "weights");
  Open(also_alice_, "weights");
  ledger_.Unlink(alice_, kHost, "weights", std::nullopt);
  Give(also_alice_, buffer);
  Give(also_alice_, buffer);
  EXPECT_EQ(CodeOf([&] { Give(also_alice_, buffer); }), Code::kNotFound);
  EXPECT_EQ(State(buffer), LeaseState::kActive);
}

TEST_F(Names, UnlinkFreesTheNameAndLeavesHoldersTheirSlab) {
  const LeaseId old = Publish(alice_, "weights");
  ledger_.Unlink(also_alice_, kHost, "weights", std::nullopt);
  const LeaseId fresh = Publish(also_alice_, "weights");
  EXPECT_NE(SlabOf(fresh), SlabOf(old));
  EXPECT_EQ(CodeOf([&] { ledger_.Unlink(alice_, kHost, "weights", old); }), Code::kNotFound);
  EXPECT_EQ(OpenedBy(Open(alice_, "weights")), fresh);
}

TEST_F(Names, RevokingEndsTheNameAndTellsEveryHolder) {
  const LeaseId buffer = Publish(alice_, "weights");
  Open(also_alice_, "weights");
  ledger_.Revoke(buffer);
  EXPECT_EQ(Refused(Open(alice_, "weights")), Code::kNotFound);
  EXPECT_TRUE(ledger_.sessions().at(alice_).revoked.contains(buffer));
  EXPECT_TRUE(ledger_.sessions().at(also_alice_).revoked.contains(buffer));
}

TEST_F(Names, OnlyTheWriterPublishes) {
  const LeaseId buffer = Publish(alice_, "weights");
  Open(also_alice_, "weights");
  EXPECT_EQ(CodeOf([&] { ledger_.Publish(also_alice_, buffer, /*writable=*/true); }),
            Code::kFailedPrecondition);
}

TEST_F(Names, OnlyAnOperatorsLeaseIsAttachedAndOnlyAHandOffReceived) {
  Publish(alice_, "weights");
  Publish(alice_, "policy", Kind::kHandoff);
  const LeaseId manual = Ask(OperatorRequest{kHost, kMiB, "uid:1", "by hand", 5s});
  EXPECT_EQ(OpenedBy(Open(alice_, "by hand", {}, OpenMode::kAttach)), manual);
  EXPECT_EQ(Refused(Open(alice_, "weights", {}, OpenMode::kAttach)), Code::kFailedPrecondition);
  EXPECT_EQ(Refused(Open(alice_, "weights", {}, OpenMode::kReceive)), Code::kFailedPrecondition);
  EXPECT_EQ(Refused(Open(alice_, "policy")), Code::kFailedPrecondition);
}

TEST_F(Names, OfAHandOffEndWithItsWriterAndItsSlabWithItsLastReader) {
  const LeaseId buckets = Publish(alice_, "policy", Kind::kHandoff);
  Open(also_alice_, "policy", {}, OpenMode::kReceive);
  Kill(alice_);
  EXPECT_EQ(Refused(Open(also_alice_, "policy", {}, OpenMode::kReceive)), Code::kNotFound);
  EXPECT_EQ(State(buckets), LeaseState::kActive);
  Give(also_alice_, buckets);
  EXPECT_EQ(State(buckets), std::nullopt);
}

using Shares = LedgerTest;

TEST_F(Shares, AreNeededToOpenOrUnlinkAnotherTenantsName) {
  const LeaseId buffer = Publish(alice_, "weights");
  EXPECT_EQ(Refused(Open(bob_, "weights")), Code::kNotFound);
  EXPECT_EQ(CodeOf([&] { ledger_.Unlink(bob_, kHost, "weights", {}); }), Code::kNotFound);
  const LeaseId reader = Open(bob_, "weights", 5s);
  ledger_.SetShare("uid:2", "uid:1", true);
  EXPECT_EQ(OpenedBy(reader), buffer);
}

TEST_F(Shares, WhenEndedLeaveWhatIsOpen) {
  ledger_.SetShare("uid:1", "uid:2", true);
  const LeaseId buffer = Publish(alice_, "weights");
  Open(bob_, "weights");
  ledger_.SetShare("uid:1", "uid:2", false);
  EXPECT_EQ(Refused(Open(bob_, "weights")), Code::kNotFound);
  EXPECT_EQ(ledger_.FindHeld(bob_, buffer).id, buffer);
}

TEST_F(Shares, DoNotPassThroughAThirdTenant) {
  ledger_.SetShare("uid:1", "uid:3", true);
  ledger_.SetShare("uid:2", "uid:3", true);
  Publish(alice_, "weights");
  EXPECT_EQ(Refused(Open(bob_, "weights")), Code::kNotFound);
}

TEST_F(Shares, NeverLeaveWarmASlabThatAnotherTenantHasSeen) {
  ledger_.SetShare("uid:1", "uid:2", true);
  const LeaseId buffer = Publish(alice_, "weights");
  Open(bob_, "weights");
  Give(bob_, buffer);
  Give(alice_, buffer);
  ledger_.Unlink(alice_, kHost, "weights", std::nullopt);
  FinishWork();
  EXPECT_EQ(LeasedMiB() + IdleMiB(), 0);
}

TEST_F(Shares, LetAReaderOpenANameThatARefusedRequestWasHiding) {
  const LeaseId bobs = Publish(bob_, "weights");
  Create(alice_, "weights", Kind::kBuffer, 80);
  ledger_.SetShare("uid:1", "uid:2", true);
  const LeaseId reader = Open(also_alice_, "weights", 60s);
  ASSERT_TRUE(Waits(reader));
  Pass(5s);
  EXPECT_EQ(OpenedBy(reader), bobs);
}

}  // namespace
}  // namespace commpool::daemon
