// Lazy holders that are asked for their room, and find none on the host.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

class StuckLenders : public LedgerTest {
 protected:
  void Lend(SessionId session, Bytes mebibytes) {
    const Bytes size = mebibytes * kMiB;
    const LeaseId claim = Ask(SessionRequest{.session = session,
                                             .pool = kGpu0,
                                             .size = size,
                                             .group = {.id = Number(session)},
                                             .kind = Kind::kRegion});
    Ask(ResizeRequest{.session = session, .lease = claim, .size = size, .lazy = true});
  }

  LeaseId TakeTurn(SessionId session, Bytes mebibytes, std::int32_t priority = 0) {
    return Ask(SessionRequest{.session = session,
                              .pool = kGpu0,
                              .size = mebibytes * kMiB,
                              .timeout = 3600s,
                              .kind = Kind::kPromise,
                              .priority = priority,
                              .lazy_regions = {Number(session)}});
  }

  void Live(int seconds) {
    for (int i = 0; i < seconds; ++i) {
      for (const SessionId session : {alice_, bob_}) ledger_.Heartbeat(session, true);
      Pass(1s);
    }
  }
};

TEST_F(StuckLenders, OneGoesAheadOfItsWaiterAndIsLeftInPeaceForAWhile) {
  Lend(alice_, 50);
  const LeaseId newcomer = TakeTurn(bob_, 50, /*priority=*/INT32_MAX);
  const LeaseId again = TakeTurn(alice_, 60, /*priority=*/INT32_MIN);
  Live(4);
  EXPECT_TRUE(Waits(again));
  Live(1);
  EXPECT_EQ(State(again), LeaseState::kActive);
  EXPECT_TRUE(Waits(newcomer));
  EXPECT_THAT(ledger_.asks(), ::testing::IsEmpty());

  Live(59);
  EXPECT_FALSE(ledger_.IsWanted(alice_, kGpu0));
  Live(1);
  EXPECT_TRUE(ledger_.IsWanted(alice_, kGpu0));
  Kill(alice_);
  EXPECT_EQ(State(newcomer), LeaseState::kActive);
}

TEST_F(StuckLenders, OfTwoThatNeedEachOtherGoneEachIsAskedAndThenOneIsRefused) {
  Lend(alice_, 40);
  Lend(bob_, 30);
  const LeaseId first = TakeTurn(alice_, 60);
  const LeaseId second = TakeTurn(bob_, 50);
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(ledger_.asks(), (Asks{{{bob_, kGpu0}, 10 * kMiB}}));
    Live(5);
    EXPECT_EQ(ledger_.asks(), (Asks{{{alice_, kGpu0}, 10 * kMiB}}));
    Live(5);
  }
  Live(5);
  EXPECT_EQ(Refused(first), Code::kFailedPrecondition);
  EXPECT_THAT(Message(first), ::testing::HasSubstr("process 201 holds the room lazily"));
  EXPECT_TRUE(Waits(second));
}

}  // namespace
}  // namespace commpool::daemon
