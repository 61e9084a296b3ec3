// Claims, and the parties in which a group's ranks make theirs.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

using Claims = LedgerTest;

TEST_F(Claims, TakeRoomButNoSlab) {
  ledger_.Request(SessionRequest{alice_, kHost, 60 * kMiB, {}, {}, {}, {}, Kind::kClaim});
  Collect();
  EXPECT_THAT(creates_, IsEmpty());
  EXPECT_EQ(ledger_.pool(kHost).usage().claimed, 60 * kMiB);
  EXPECT_THAT(Message(Ask(Want(bob_, 30))), HasSubstr("a claim of uid:1 (pid 101, 60.0 MiB)"));
}

TEST_F(Claims, LastUntilReleaseOrDeathAndPastTheTtl) {
  const LeaseId first = Claim(alice_, 60);
  const LeaseId second = Claim(bob_, 60, 60s);
  const LeaseId third = Claim(also_alice_, 60, 60s);
  Pass(30s);
  EXPECT_TRUE(Waits(second));
  Give(alice_, first);
  EXPECT_NE(State(second), std::nullopt);
  EXPECT_TRUE(Waits(third));
  Kill(bob_);
  EXPECT_NE(State(third), std::nullopt);
}

TEST_F(Claims, OnAGpuAreGrantedOnlyOnceIdleSlabsAreGone) {
  Give(alice_, Take(alice_, 10, kGpu0));
  const LeaseId claim =
      ledger_.Request(SessionRequest{bob_, kGpu0, 2 * kMiB, {}, {}, {}, {}, Kind::kClaim});
  EXPECT_EQ(State(claim), std::nullopt);
  FinishFree();
  EXPECT_EQ(State(claim), LeaseState::kActive);
}

TEST_F(Claims, GiveTheirRoomToTheirSlabAndNotToAWaiter) {
  SessionRequest request = Want(alice_, 50);
  request.claim = Claim(alice_, 80);
  const LeaseId waiter = Wait(bob_, 40);
  EXPECT_EQ(State(Ask(request)), LeaseState::kActive);
  EXPECT_EQ(ledger_.FindLease(*request.claim).size, 30 * kMiB);
  EXPECT_TRUE(Waits(waiter));
}

TEST_F(Claims, CannotBeRegistered) {
  const LeaseId claim = Claim(alice_, 1);
  EXPECT_EQ(CodeOf([&] { ledger_.Register(alice_, claim, Registration::kLocal, {}); }),
            Code::kFailedPrecondition);
}

class Gangs : public LedgerTest {
 protected:
  // Job 1 is of uid:1, and job 2 of uid:2. Each has two ranks.
  SessionId SessionOf(std::uint64_t job, std::uint32_t rank) const {
    return std::array{alice_, also_alice_, bob_, also_bob_}.at(2 * (job - 1) + rank);
  }

  LeaseId Join(std::uint64_t job, std::uint32_t rank, Bytes mebibytes, PoolId pool,
               Duration timeout = 5s) {
    return Ask(SessionRequest{.session = SessionOf(job, rank),
                              .pool = pool,
                              .size = mebibytes * kMiB,
                              .group = {.id = job, .rank = rank, .size = 2},
                              .timeout = timeout,
                              .kind = Kind::kClaim,
                              .gang = {2, ticket_}});
  }

  const SessionId also_bob_ = ledger_.OpenSession({202, "uid:2", 0, 4});
  std::uint64_t ticket_ = 1;
};

TEST_F(Gangs, OfTwoJobsNeverDeadlockInWhateverOrderTheirRanksArrive) {
  std::array order = {0, 1, 2, 3};
  do {
    ++ticket_;
    std::array<LeaseId, 4> ids{};
    for (const int i : order) ids[i] = Join(1 + i / 2, i % 2, 60, i % 2 == 0 ? kGpu0 : kGpu1);
    const int last = order.back() / 2;
    for (const int job : {1 - last, last}) {
      for (const int rank : {0, 1}) ASSERT_EQ(State(ids[2 * job + rank]), LeaseState::kActive);
      for (const int rank : {0, 1}) Give(SessionOf(1 + job, rank), ids[2 * job + rank]);
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST_F(Gangs, HoldNothingAndBlockNobodyUntilTheyAreWhole) {
  const LeaseId early = Join(1, 0, 60, kGpu0);
  Take(bob_, 80, kGpu0);
  Pass(5s);
  EXPECT_THAT(Message(early), HasSubstr("1 more of its group's ranks on this node must ask"));
}

TEST_F(Gangs, GetNoRoomInOnePoolWhileAnotherIsFull) {
  Take(bob_, 80, kGpu1);
  const LeaseId fits = Join(1, 0, 10, kGpu0);
  const LeaseId does_not = Join(1, 1, 10, kGpu1, 60s);
  EXPECT_EQ(LeasedMiB(kGpu0), 0);
  Pass(5s);
  EXPECT_THAT(Message(fits), HasSubstr("rank 1 of its group has no room on GPU-1"));
  EXPECT_EQ(Refused(does_not), Code::kTimeout);
}

TEST_F(Gangs, AreNotStarvedByLaterRequestsInThePoolThatHasRoom) {
  const LeaseId held = Take(bob_, 80, kGpu1);
  const LeaseId first = Join(1, 0, 60, kGpu0);
  Join(1, 1, 60, kGpu1);
  EXPECT_TRUE(Waits(Claim(also_bob_, 30, 5s, kGpu0)));
  Give(bob_, held);
  FinishWork();
  EXPECT_EQ(State(first), LeaseState::kActive);
}

TEST_F(Gangs, FallWithARankThatDies) {
  Take(bob_, 80, kGpu1);
  const LeaseId survivor = Join(1, 0, 10, kGpu0);
  Join(1, 1, 10, kGpu1);
  Kill(also_alice_);
  EXPECT_THAT(Message(survivor), HasSubstr("rank 1 of the group has stopped waiting"));
}

TEST_F(Gangs, FailAtOnceIfTheyCouldNeverFitTogether) {
  const LeaseId first = Join(1, 0, 50, kHost);
  EXPECT_EQ(Refused(Join(1, 1, 50, kHost)), Code::kOutOfMemory);
  EXPECT_THAT(Message(first), HasSubstr("need 100.0 MiB of host together"));
}

TEST_F(Gangs, MayHaveARankThatNeedsNothing) {
  const LeaseId first = Join(1, 0, 80, kHost);
  EXPECT_EQ(State(Join(1, 1, 0, kHost)), LeaseState::kActive);
  EXPECT_EQ(State(first), LeaseState::kActive);
}

TEST_F(Gangs, DoNotMixOneAttemptWithTheNext) {
  const LeaseId stale = Join(1, 0, 10, kHost);
  ++ticket_;
  EXPECT_TRUE(Waits(Join(1, 1, 10, kHost)));
  EXPECT_TRUE(Waits(stale));
}

}  // namespace
}  // namespace commpool::daemon
