// Who may pass the first in line, and why nobody starves or waits in a circle.
#include <random>

#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using testing::HasSubstr;

class Line : public LedgerTest {
 protected:
  bool Holds(LeaseId id) const { return State(id).has_value(); }

  LeaseId TopUp(SessionId session, Bytes more, Bytes slab, Duration timeout = {}) {
    SessionRequest request = Want(session, more);
    request.kind = Kind::kClaim;
    request.for_slab = slab * kMiB;
    request.timeout = timeout;
    return Ask(request);
  }

  const SessionId carol_ = ledger_.OpenSession({301, "uid:1", 0, 4});
};

TEST_F(Line, ThoseWhoPassTogetherHoldOnlyWhatTheFirstDoesNotNeed) {
  const LeaseId earlier = Claim(alice_, 30);
  const LeaseId first = Claim(bob_, 60, 5s);
  EXPECT_TRUE(Holds(Claim(also_alice_, 15)));
  EXPECT_THAT(Message(Claim(carol_, 6)), HasSubstr("an earlier request is waiting"));
  EXPECT_TRUE(Holds(Claim(carol_, 5)));
  Give(alice_, earlier);
  EXPECT_TRUE(Holds(first));
}

TEST_F(Line, AGroupThatCameLaterGrowsOnlyWithinWhatTheFirstDoesNotNeed) {
  Claim(alice_, 30);
  Claim(bob_, 60, 5s);
  Take(carol_, 1);
  Take(carol_, 19);
  EXPECT_EQ(Refused(Ask(Want(carol_, 1))), Code::kOutOfMemory);
}

TEST_F(Line, NobodyPassesOnceOnlyThoseWhoPassedAreInTheWay) {
  Claim(alice_, 15);
  const LeaseId leaves = Claim(alice_, 30);
  const LeaseId first = Claim(bob_, 60, 5s);
  const LeaseId passer = Claim(carol_, 10);
  Give(alice_, leaves);
  EXPECT_FALSE(Holds(Claim(also_alice_, 1)));
  EXPECT_TRUE(Holds(Create(carol_, "buckets"))) << "the first in line is waiting for this holder";
  Give(carol_, passer);
  EXPECT_TRUE(Holds(first));
}

TEST_F(Line, AHolderFinishesItsWorkWithAnyKindOfLeaseFromAnyOfItsSessions) {
  Claim(alice_, 40);
  Claim(bob_, 80, 5s);
  Take(alice_, 10);
  Take(ledger_.OpenSession({101, "uid:1", 0, 5}), 10);
  EXPECT_TRUE(Holds(Create(alice_, "policy", Kind::kHandoff)));
  EXPECT_TRUE(Holds(Claim(alice_, 10)));
  EXPECT_FALSE(Holds(Claim(also_alice_, 1)));
}

TEST_F(Line, WhatAHolderTakesPastTheFirstGivesNoRightToPassAgain) {
  Take(alice_, 1);
  const LeaseId earlier = Claim(alice_, 20);
  const LeaseId first = Claim(bob_, 70, 5s);
  const LeaseId extra = Claim(alice_, 20);
  Give(alice_, earlier);
  EXPECT_FALSE(Holds(Claim(alice_, 20)));
  Give(alice_, extra);
  EXPECT_TRUE(Holds(first));
}

TEST_F(Line, AWriterPassesForAHolderThatWaitsForItsName) {
  Claim(alice_, 40);
  Claim(bob_, 80, 5s);
  const LeaseId buckets = Create(carol_, "policy", Kind::kHandoff);
  Open(also_alice_, "policy", 5s, OpenMode::kReceive);
  EXPECT_TRUE(Waits(buckets));
  Open(alice_, "policy", 5s, OpenMode::kReceive);
  EXPECT_TRUE(Holds(buckets));
}

TEST_F(Line, TheSameRuleHoldsUnderAQuota) {
  ledger_.SetQuota(kHost, "uid:1", 40 * kMiB);
  const LeaseId earlier = Claim(alice_, 20);
  const LeaseId first = Claim(also_alice_, 30, 5s);
  EXPECT_FALSE(Holds(Claim(carol_, 11)));
  EXPECT_TRUE(Holds(Claim(carol_, 10)));
  EXPECT_TRUE(Holds(Claim(bob_, 40)));
  Give(alice_, earlier);
  EXPECT_TRUE(Holds(first));
}

TEST_F(Line, ATopUpAndATradeHaveOnePlace) {
  LeaseId slab = Take(alice_, 50);
  Claim(bob_, 70, 5s);
  for (const Bytes size : {55, 60}) {
    SessionRequest request = Want(alice_, size);
    request.trade = {{slab}, {TopUp(alice_, 5, size)}};
    slab = Ask(request);
    ASSERT_TRUE(Holds(slab));
  }
  EXPECT_EQ(LeasedMiB(), 60);
}

TEST_F(Line, ATopUpIsJudgedAndRefusedAsItsSlab) {
  Take(alice_, 50);
  EXPECT_THAT(Message(TopUp(alice_, 40, 90, 5s)),
              HasSubstr("cannot lease 90.0 MiB on host: that is more than the pool's limit"));
}

TEST_F(Line, ATopUpWaitsWithItsSlabsUntilAnotherHolderWaits) {
  Take(alice_, 30);
  Take(bob_, 30);
  const LeaseId older = TopUp(alice_, 30, 60, 5s);
  Claim(carol_, 50, 5s);
  EXPECT_TRUE(Waits(older));
  EXPECT_EQ(Refused(TopUp(bob_, 30, 60, 5s)), Code::kFailedPrecondition);
  EXPECT_TRUE(Waits(older));
  const LeaseId second_claim = Claim(bob_, 30, 5s);
  EXPECT_EQ(Refused(older), Code::kFailedPrecondition);
  EXPECT_TRUE(Waits(second_claim));
}

// Each small client takes its next lease before it lets go of its last, and may keep a tiny slab.
TEST(Starvation, TheFirstInLineGetsInHoweverTheOthersOverlap) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Ledger ledger(TestOptions());
    const auto claim = [&](SessionId session, Bytes size, Duration timeout = {}) {
      const LeaseId id = ledger.Request(SessionRequest{.session = session,
                                                       .pool = kHost,
                                                       .size = size,
                                                       .timeout = timeout,
                                                       .kind = Kind::kClaim});
      return ledger.leases().contains(id) || ledger.waiters().contains(id) ? id : LeaseId{};
    };
    std::vector<std::pair<SessionId, LeaseId>> clients;
    Bytes for_good = 0;
    for (int pid = 1; pid <= 5; ++pid) {
      const SessionId session = ledger.OpenSession({pid, "uid:1"});
      const Bytes keeps = random() % 3 * kMiB;
      if (keeps > 0) claim(session, keeps);
      for_good += keeps;
      clients.emplace_back(session, claim(session, (1 + random() % 12) * kMiB));
    }
    const Bytes need = 80 * kMiB - for_good - random() % 20 * kMiB;
    const LeaseId first = claim(ledger.OpenSession({9, "uid:2"}), need, 5s);
    for (int round = 0; round < 4; ++round) {
      std::ranges::shuffle(clients, random);
      for (auto& [session, lease] : clients) {
        const LeaseId last = std::exchange(lease, claim(session, (1 + random() % 12) * kMiB));
        if (last != LeaseId{}) ledger.Release(session, {{SlabReturn{last}}});
        ledger.TakeEffects();
      }
    }
    EXPECT_TRUE(ledger.leases().contains(first));
  }
}

}  // namespace
}  // namespace commpool::daemon
