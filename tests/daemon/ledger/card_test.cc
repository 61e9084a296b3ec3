// Memory that is on a GPU outside any lease.
#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// The card is as large as its pool, 80 MiB, so a client's context is at most 10.
class Cards : public LedgerTest {
 protected:
  static constexpr int kAlice = 101;
  static constexpr int kAlsoAlice = 102;
  static constexpr int kBob = 201;
  static constexpr int kStranger = 900;
  static constexpr Bytes kSpare = 80 * kMiB / 32;

  // In MiB. The card has what is listed and `unlisted`, which is less than 0 if some is listed
  // twice.
  void Read(const std::map<int, Bytes>& listed, int unlisted = 0) {
    CardReading reading{.capacity = 80 * kMiB, .used = unlisted * kMiB};
    for (const auto& [pid, mebibytes] : listed) {
      reading.processes.push_back({pid, mebibytes * kMiB, "python"});
      reading.used += mebibytes * kMiB;
    }
    ledger_.NoteCard(kGpu0, reading);
    FinishWork();
  }

  static SessionRequest Room(SessionId session, Kind kind, Bytes mebibytes, Duration timeout = {}) {
    return {.session = session,
            .pool = kGpu0,
            .size = mebibytes * kMiB,
            .timeout = timeout,
            .kind = kind};
  }
  LeaseId OnCard(SessionId session, Bytes mebibytes, Duration timeout = {}) {
    return Ask(Room(session, Kind::kClaim, mebibytes, timeout));
  }
  bool Has(LeaseId id) const { return State(id) == LeaseState::kActive; }
  const Card& card() const { return ledger_.pool(kGpu0).card(); }
  Bytes InTheWayMiB() const { return card().InTheWayOf({}) / kMiB; }
};

TEST_F(Cards, AStrangersMemoryIsNotRoomAndTheErrorNamesIt) {
  Read({{kStranger, 50}});
  const LeaseId refused = OnCard(alice_, 32);
  EXPECT_EQ(Refused(refused), Code::kOutOfMemory);
  EXPECT_THAT(Message(refused), AllOf(HasSubstr("pid 900 (python) holds 50.0 MiB"),
                                      Not(HasSubstr("raise the limit"))));
  const LeaseId late = OnCard(alice_, 32, 1s);
  Pass(1s);
  EXPECT_EQ(Refused(late), Code::kTimeout);
  EXPECT_THAT(Message(late), HasSubstr("pid 900"));
  EXPECT_TRUE(Has(OnCard(alice_, 30)));
}

TEST_F(Cards, ARequestWaitsUntilThatMemoryIsFreed) {
  Read({{kStranger, 50}});
  const LeaseId id = OnCard(alice_, 60, 5s);
  Read({{kStranger, 22}});
  EXPECT_TRUE(Waits(id));
  Read({{kStranger, 20}});
  EXPECT_TRUE(Has(id));
}

TEST_F(Cards, MemoryThatFitsAboveTheLimitTakesNothingFromIt) {
  LedgerOptions options = TestOptions();
  options.pools[1].limit = 60 * kMiB;
  ledger_.Configure(options);
  Read({{kStranger, 20}});
  EXPECT_TRUE(Has(OnCard(alice_, 60)));
  EXPECT_THAT(Message(OnCard(bob_, 2)), Not(HasSubstr("pid 900")));
}

TEST_F(Cards, AProcessIsNeverBlockedByItsOwnMemoryNorAGangByItsRanks) {
  Read({{kAlice, 30}, {kAlsoAlice, 30}});
  EXPECT_FALSE(Has(OnCard(bob_, 22)));
  const LeaseId own = OnCard(alice_, 50);
  EXPECT_TRUE(Has(own));
  Give(alice_, own);

  std::vector<LeaseId> ranks;
  for (const SessionId session : {alice_, also_alice_}) {
    SessionRequest request = Room(session, Kind::kClaim, 40, 5s);
    request.group = {.id = 7, .rank = static_cast<std::uint32_t>(ranks.size()), .size = 2};
    request.gang = {.size = 2, .ticket = 1};
    ranks.push_back(Ask(request));
  }
  EXPECT_TRUE(Has(ranks[0]) && Has(ranks[1]));
}

TEST_F(Cards, OnlyWhatAProcessUsesBeyondItsLeasesIsOutside) {
  OnCard(alice_, 20);
  Read({{kAlice, 12}});
  EXPECT_EQ(InTheWayMiB(), 0);
  Read({{kAlice, 50}});
  EXPECT_EQ(InTheWayMiB(), 30);
  EXPECT_FALSE(Has(OnCard(bob_, 32)));
  EXPECT_TRUE(Has(OnCard(bob_, 30)));
}

TEST_F(Cards, ASharedSlabCountsOnceWhoeverTheDriverListsItUnder) {
  SessionRequest request = Room(alice_, Kind::kBuffer, 20);
  request.name = "weights";
  request.ttl = 20s;
  ledger_.Publish(alice_, Ask(request), /*writable=*/false);
  ASSERT_TRUE(OpenedBy(Ask(OpenRequest{also_alice_, kGpu0, "weights"})));

  Read({{kAlice, 14}, {kAlsoAlice, 0}}, 20);  // Under the daemon.
  EXPECT_EQ(InTheWayMiB(), 14);
  Read({{kAlice, 14}, {kAlsoAlice, 20}});  // Under one that maps it.
  EXPECT_LE(InTheWayMiB(), 14);
  Read({{kAlice, 34}, {kAlsoAlice, 20}}, -20);  // Under each.
  EXPECT_EQ(card().InTheWayFrom(kAlice), 14 * kMiB);
  EXPECT_EQ(InTheWayMiB(), 14);
  EXPECT_EQ(card().unexplained(), 0);
}

TEST_F(Cards, MemoryThatTwoStrangersShareCountsOnce) {
  Read({{kStranger, 30}, {kStranger + 1, 30}}, -30);
  EXPECT_EQ(InTheWayMiB(), 30);
}

TEST_F(Cards, ALeaversMemoryCountsOnceAndTheArrivalKeepsPaceWithTheCard) {
  const LeaseId leaver = Ask(Room(alice_, Kind::kRegion, 40));
  Ask(ResizeRequest{alice_, leaver, 40 * kMiB, /*leaving=*/true});
  Read({{kAlice, 40}, {kStranger, 30}});
  const LeaseId promise = Ask(Room(bob_, Kind::kPromise, 50, 5s));
  ASSERT_TRUE(Has(promise));

  SessionRequest chunk = Room(bob_, Kind::kRegion, 20, 5s);
  chunk.claim = promise;
  const LeaseId drawn = Ask(chunk);
  EXPECT_FALSE(Has(drawn));
  Ask(ResizeRequest{alice_, leaver, 30 * kMiB, /*leaving=*/true});
  EXPECT_TRUE(Has(drawn));
}

TEST_F(Cards, ALazyHolderIsAskedForWhatTheCardLacks) {
  const LeaseId lent = Ask(Room(alice_, Kind::kRegion, 40));
  Ask(ResizeRequest{.session = alice_, .lease = lent, .size = 40 * kMiB, .lazy = true});
  Read({{kAlice, 40}, {kStranger, 30}});
  EXPECT_TRUE(Waits(OnCard(bob_, 24, 5s)));
  EXPECT_EQ(ledger_.asks(), (Asks{{{alice_, kGpu0}, 14 * kMiB + kSpare}}));
}

TEST_F(Cards, ALazyHolderMakesWayForContextsAsFarAsItCan) {
  const LeaseId lent = Ask(Room(alice_, Kind::kRegion, 40));
  Ask(ResizeRequest{.session = alice_, .lease = lent, .size = 40 * kMiB, .lazy = true});
  Read({{kAlice, 44}, {kBob, 4}});
  const LeaseId some = OnCard(bob_, 40, 5s);
  EXPECT_EQ(ledger_.asks(), (Asks{{{alice_, kGpu0}, 8 * kMiB + kSpare}}));
  ledger_.Cancel(bob_, some);

  const LeaseId all = OnCard(bob_, 80, 5s);
  EXPECT_EQ(ledger_.asks(), (Asks{{{alice_, kGpu0}, 40 * kMiB}}));
  Give(alice_, lent);
  EXPECT_TRUE(Has(all));
}

TEST_F(Cards, ALazyHolderMakesWayForMemoryWhoseOwnerIsNotKnown) {
  const LeaseId lent = Ask(Room(alice_, Kind::kRegion, 40));
  Ask(ResizeRequest{.session = alice_, .lease = lent, .size = 40 * kMiB, .lazy = true});
  ledger_.NoteCard(kGpu0, {.capacity = 80 * kMiB, .used = 46 * kMiB, .trouble = "no pids"});
  OnCard(bob_, 40, 5s);
  EXPECT_EQ(ledger_.asks(), (Asks{{{alice_, kGpu0}, 6 * kMiB + kSpare}}));
}

TEST_F(Cards, TheHolderOfASoleTurnGrowsIntoWhatTheNextOneLends) {
  const auto sole = [&](SessionId session, Bytes mebibytes) {
    SessionRequest request = Room(session, Kind::kPromise, mebibytes, 5s);
    request.sole = true;
    return Ask(request);
  };
  const LeaseId lent = Ask(Room(alice_, Kind::kRegion, 50));
  Ask(ResizeRequest{.session = alice_, .lease = lent, .size = 50 * kMiB, .lazy = true});
  EXPECT_TRUE(Has(sole(bob_, 2)));
  const LeaseId next = sole(alice_, 50);
  const LeaseId more = OnCard(bob_, 50, 5s);
  EXPECT_EQ(ledger_.asks(), (Asks{{{alice_, kGpu0}, 22 * kMiB}}));
  Give(alice_, lent);
  EXPECT_TRUE(Has(more));
  EXPECT_TRUE(Waits(next));
}

TEST_F(Cards, ClientsContextsKeepNeitherFromTheWholePool) {
  Read({{kAlice, 10}, {kBob, 10}});
  const LeaseId first = OnCard(alice_, 80);
  const LeaseId second = OnCard(bob_, 80, 5s);
  EXPECT_TRUE(Has(first));
  Give(alice_, first);
  FinishWork();
  EXPECT_TRUE(Has(second));
}

TEST_F(Cards, OneThatIsShutOutHoldsUpNobodyAndAsksOnlyThoseInItsWayToYield) {
  Read({{kBob, 40}});
  const LeaseId shut_out = OnCard(alice_, 60, 5s);
  EXPECT_TRUE(Has(OnCard(also_alice_, 10)));
  EXPECT_TRUE(Has(OnCard(bob_, 10)));
  EXPECT_TRUE(Waits(shut_out));
  EXPECT_FALSE(ledger_.IsWanted(also_alice_, kGpu0));
  EXPECT_TRUE(ledger_.IsWanted(bob_, kGpu0));
}

TEST_F(Cards, OfTwoThatWaitForEachOthersMemoryTheLaterIsRefused) {
  Read({{kAlice, 30}, {kBob, 30}});
  const LeaseId first = OnCard(alice_, 60, 5s);
  const LeaseId second = OnCard(bob_, 60, 5s);
  const LeaseId bystander = OnCard(also_alice_, 60, 5s);
  Read({{kAlice, 30}, {kBob, 30}});
  EXPECT_EQ(Refused(second), Code::kOutOfMemory);
  EXPECT_THAT(Message(second), AllOf(HasSubstr("pid 101"), HasSubstr("in turn wait")));
  Read({{kAlice, 30}, {kBob, 30}});
  EXPECT_TRUE(Waits(first) && Waits(bystander));
  Read({{kAlice, 30}});
  EXPECT_TRUE(Has(first));
}

TEST_F(Cards, TwoThatWaitForAStrangerAreNoDeadlock) {
  Read({{kAlice, 12}, {kBob, 12}, {kStranger, 50}});
  const LeaseId first = OnCard(alice_, 60, 5s);
  const LeaseId second = OnCard(bob_, 60, 5s);
  Read({{kAlice, 12}, {kBob, 12}, {kStranger, 50}});
  EXPECT_TRUE(Waits(first) && Waits(second));
}

TEST_F(Cards, ARequestForTheWholePoolTakesWhatIsLeftIfThatIsMostOfIt) {
  Read({{kStranger, 40}});
  SessionRequest request = Room(alice_, Kind::kPromise, 2, 5s);
  request.whole = true;
  const LeaseId id = Ask(request);
  EXPECT_TRUE(Waits(id));
  Read({{kStranger, 5}});
  ASSERT_TRUE(Has(id));
  EXPECT_EQ(ledger_.FindLease(id).size, 74 * kMiB);
}

TEST_F(Cards, WhereTheDriverCannotTellOnlyLeasesCount) {
  Read({{kStranger, 50}});
  const LeaseId id = OnCard(alice_, 60, 5s);
  ledger_.NoteCard(kGpu0, {.trouble = "no answer"});
  FinishWork();
  EXPECT_TRUE(Has(id));

  Give(alice_, id);
  Read({}, 50);
  EXPECT_EQ(card().unexplained(), 50 * kMiB);
  EXPECT_TRUE(Has(OnCard(alice_, 60)));
}

}  // namespace
}  // namespace commpool::daemon
