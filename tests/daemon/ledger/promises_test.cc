// What a switch needs of the ledger: claims that change size, promises, parked chunks, priorities.
#include <random>

#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Switches : public LedgerTest {
 protected:
  static SessionRequest Room(SessionId session, Kind kind, Bytes mebibytes, Duration timeout = {}) {
    return {.session = session,
            .pool = kGpu0,
            .size = mebibytes * kMiB,
            .timeout = timeout,
            .kind = kind};
  }

  LeaseId Region(SessionId session, Bytes mebibytes) {
    return Ask(Room(session, Kind::kRegion, mebibytes));
  }

  LeaseId Promise(SessionId session, Bytes mebibytes, std::int32_t priority = 0) {
    SessionRequest request = Room(session, Kind::kPromise, mebibytes, 5s);
    request.priority = priority;
    request.parked = request.size;
    return Ask(request);
  }

  LeaseId Draw(SessionId session, LeaseId promise, Bytes mebibytes,
               std::optional<LeaseId> into = std::nullopt) {
    if (into) {
      return Ask(
          ResizeRequest{session, *into, (MiBOf(*into) + mebibytes) * kMiB, false, 2s, promise});
    }
    SessionRequest request = Room(session, Kind::kRegion, mebibytes, 2s);
    request.claim = promise;
    return Ask(request);
  }

  void Shrink(SessionId session, LeaseId id, Bytes mebibytes, bool leaving = true) {
    const LeaseId request = Ask(ResizeRequest{session, id, mebibytes * kMiB, leaving});
    EXPECT_TRUE(done_.contains(request));
  }

  LeaseId Park(SessionId session, PoolId from = kGpu0, bool only_idle = false) {
    return Ask(SessionRequest{.session = session,
                              .pool = kHost,
                              .size = 40 * kMiB,
                              .kind = Kind::kParked,
                              .parked_from = from,
                              .only_idle = only_idle});
  }

  Bytes MiBOf(LeaseId id) const { return ledger_.FindLease(id).size / kMiB; }
  std::vector<SlabId> UnwantedOf(SessionId session) const {
    return ledger_.pool(kHost).mappings().UnwantedOf(session);
  }

  const SessionId carol_ = ledger_.OpenSession({301, "uid:3", 0, 4});
};

TEST_F(Switches, RoomIsPromisedOnlyOnceAllOfItIsSureToCome) {
  const LeaseId weights = Region(alice_, 40);
  const LeaseId cache = Region(alice_, 40);
  const LeaseId promise = Promise(bob_, 60);
  Shrink(alice_, cache, 2);
  EXPECT_TRUE(Waits(promise)) << "half of the room is still in use";
  Shrink(alice_, weights, 40);
  EXPECT_EQ(State(promise), LeaseState::kActive);
  EXPECT_EQ(LeasedMiB(kGpu0), 42);
}

TEST_F(Switches, EachChunkIsGrantedAsItsRoomIsGivenUp) {
  const LeaseId leaver = Region(alice_, 80);
  Shrink(alice_, leaver, 80);
  const LeaseId promise = Promise(bob_, 80);
  const LeaseId arriver = Draw(bob_, promise, 10);
  EXPECT_EQ(State(arriver), std::nullopt);
  Shrink(alice_, leaver, 70);
  Draw(bob_, promise, 10, arriver);
  EXPECT_EQ(MiBOf(arriver), 10);
  Shrink(alice_, leaver, 50);
  EXPECT_EQ(MiBOf(arriver), 20);
  EXPECT_EQ(Refused(Claim(carol_, 2, {}, kGpu0)), Code::kOutOfMemory) << "it took promised room";
}

TEST_F(Switches, RoomThatIsLeavingIsPromisedOnceAndOnlyToAPromiseThatMayWait) {
  Shrink(alice_, Region(alice_, 80), 80);
  EXPECT_EQ(Refused(Ask(Room(bob_, Kind::kPromise, 50))), Code::kOutOfMemory);
  EXPECT_FALSE(Waits(Promise(bob_, 50)));
  EXPECT_TRUE(Waits(Promise(carol_, 50)));
  EXPECT_TRUE(Waits(Claim(also_alice_, 10, 5s, kGpu0)));
}

TEST_F(Switches, ADrawFailsAtItsOwnDeadlineIfTheLeaverStalls) {
  Shrink(alice_, Region(alice_, 80), 80);
  const LeaseId draw = Draw(bob_, Promise(bob_, 80), 10);
  Pass(1900ms);
  EXPECT_EQ(Refused(draw), std::nullopt);
  Pass(100ms);
  EXPECT_THAT(Message(draw), HasSubstr("has not been given up"));
}

TEST_F(Switches, ALeaverIsToldWhatTheFirstInLineWillReturnOnlyIfItCanUseThat) {
  Region(alice_, 80);
  const LeaseId promise = Promise(also_alice_, 60);
  EXPECT_EQ(ledger_.Returning(alice_, kGpu0, 60 * kMiB), 60 * kMiB);
  EXPECT_EQ(ledger_.Returning(alice_, kGpu0, 58 * kMiB), 0);
  ledger_.Cancel(also_alice_, promise);
  Promise(bob_, 60);
  EXPECT_EQ(ledger_.Returning(alice_, kGpu0, 80 * kMiB), 0) << "no slab passes between tenants";
  EXPECT_TRUE(ledger_.IsWanted(alice_, kGpu0));
  EXPECT_FALSE(ledger_.IsWanted(also_alice_, kGpu0));
}

TEST_F(Switches, GrowthOfAClaimThatHasBeenReleasedChargesNothing) {
  const LeaseId other = Region(bob_, 70);
  const LeaseId region = Region(alice_, 10);
  const LeaseId growth = Ask(ResizeRequest{alice_, region, 30 * kMiB, false, 5s});
  Give(alice_, region);
  Give(bob_, other);
  EXPECT_EQ(Refused(growth), Code::kNotFound);
  EXPECT_EQ(LeasedMiB(kGpu0), 0);
}

TEST_F(Switches, OnlyAClaimGrowsAndNeitherPastTheLimitNorWhileItLeaves) {
  const LeaseId region = Region(alice_, 10);
  const auto resize = [&](LeaseId id, Bytes mebibytes, bool leaving) {
    return CodeOf([&] { Ask(ResizeRequest{alice_, id, mebibytes * kMiB, leaving, 5s}); });
  };
  EXPECT_EQ(resize(Promise(alice_, 10), 4, false), Code::kInvalidArgument);
  EXPECT_EQ(resize(region, 0, false), Code::kInvalidArgument);
  EXPECT_EQ(resize(region, 20, true), Code::kInvalidArgument);
  EXPECT_EQ(resize(region, 82, false), Code::kOutOfMemory);
  EXPECT_EQ(resize(region, 19, false), std::nullopt);
  EXPECT_EQ(MiBOf(region), 20);
}

TEST_F(Switches, AnotherSessionsPromiseNeedsItsTokenAndItsTenant) {
  const LeaseId promise = Promise(alice_, 20);
  const auto draw = [&](SessionId session, std::uint64_t token) {
    SessionRequest request = Room(session, Kind::kRegion, 4);
    request.claim = promise;
    request.claim_token = token;
    return CodeOf([&] { Ask(request); });
  };
  EXPECT_EQ(draw(also_alice_, 2), Code::kNotFound);
  EXPECT_EQ(draw(bob_, 1), Code::kNotFound);
  EXPECT_EQ(draw(also_alice_, 1), std::nullopt);
  EXPECT_EQ(MiBOf(promise), 16);
}

TEST_F(Switches, OneThatWentAheadByItsPriorityMayFinishItsWork) {
  const LeaseId holder = Region(alice_, 80);
  const LeaseId low = Promise(bob_, 70);
  const LeaseId high = Promise(carol_, 40, /*priority=*/1);
  Give(alice_, holder);
  EXPECT_FALSE(Waits(high));
  EXPECT_EQ(State(Region(carol_, 30)), LeaseState::kActive);
  EXPECT_TRUE(Waits(low));
}

TEST_F(Switches, ThoseWhoPassAHigherPriorityHoldOnlyWhatItDoesNotNeed) {
  const LeaseId holder = Region(alice_, 80);
  const LeaseId first = Promise(bob_, 14);
  const LeaseId second = Promise(also_alice_, 14);
  Promise(carol_, 60, /*priority=*/1);
  Shrink(alice_, holder, 40, /*leaving=*/false);
  EXPECT_FALSE(Waits(first));
  EXPECT_TRUE(Waits(second));
}

TEST_F(Switches, AParkedSlabWaitsForTheSameGpuForAsLongAsItIsMapped) {
  const LeaseId first = Park(alice_);
  const SlabId slab = SlabOf(first);
  Give(alice_, first);
  Pass(100s);
  const LeaseId elsewhere = Park(also_alice_, kGpu1);
  EXPECT_NE(SlabOf(elsewhere), slab);
  const LeaseId second = Park(also_alice_);
  EXPECT_EQ(SlabOf(second), slab);
  Give(also_alice_, second);
  Kill(alice_);
  EXPECT_THAT(frees_, IsEmpty());
  ledger_.NoteKeepsNothing(also_alice_);
  FinishWork();
  EXPECT_EQ(IdleMiB(), 0);
  EXPECT_EQ(LeasedMiB(), 40);
}

TEST_F(Switches, AChunkThatWantsOnlyAnIdleSlabGetsNoNewOne) {
  EXPECT_EQ(CodeOf([&] { Park(alice_, kHost); }), Code::kInvalidArgument);
  const LeaseId none = Park(alice_, kGpu0, /*only_idle=*/true);
  EXPECT_TRUE(done_.contains(none));
  EXPECT_EQ(LeasedMiB(), 0);
  Give(alice_, Park(alice_));
  EXPECT_EQ(State(Park(alice_, kGpu0, /*only_idle=*/true)), LeaseState::kActive);
}

TEST_F(Switches, AnUnwantedSlabIsCountedUntilEveryoneHasUnmappedIt) {
  const LeaseId first = Park(alice_);
  const SlabId slab = SlabOf(first);
  Give(alice_, first);
  Give(also_alice_, Park(also_alice_));
  const LeaseId claim = Claim(bob_, 80);
  EXPECT_THAT(UnwantedOf(alice_), ElementsAre(slab));
  ledger_.Unmap(alice_, {&slab, 1});
  FinishWork();
  EXPECT_EQ(State(claim), std::nullopt);
  ledger_.Unmap(also_alice_, {&slab, 1});
  FinishWork();
  EXPECT_EQ(State(claim), LeaseState::kActive);
}

TEST_F(Switches, SlabsThatATenantDoesNotUnmapCountAgainstItsQuota) {
  ledger_.SetQuota(kHost, "uid:1", 40 * kMiB);
  Give(alice_, Park(alice_));
  const LeaseId claim = Claim(bob_, 80);
  Pass(Mappings::kAnswerLimit);
  EXPECT_THAT(Message(claim), HasSubstr("pid 101 has not unmapped"));
  EXPECT_THAT(Message(Park(alice_)), HasSubstr("holds 40.0 MiB of its quota"));
}

TEST_F(Switches, NoSlabStaysWarmOnAGpuUnlessAWaiterTakesIt) {
  const LeaseId first = Take(alice_, 60, kGpu0);
  const SlabId slab = SlabOf(first);
  SessionRequest request = Want(also_alice_, 60, kGpu0);
  request.timeout = 5s;
  const LeaseId second = Ask(request);
  Give(alice_, first);
  EXPECT_EQ(SlabOf(second), slab);
  Give(also_alice_, second);
  FinishWork();
  EXPECT_EQ(IdleMiB(kGpu0), 0);
}

// Each job asks for a promise, fills it, stays a while and leaves, a step at a time in any order.
TEST_F(Switches, JobsInAnyOrderNeverOverfillThePoolOrWaitForEachOther) {
  struct Job {
    SessionId session;
    Bytes size = 0;
    std::optional<LeaseId> promise;
    std::optional<LeaseId> region;
    bool leaving = false;
    int turns = 0;
  };
  std::array<Job, 4> jobs{{{alice_}, {also_alice_}, {bob_}, {carol_}}};
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  const auto is_answered = [&](const Job& job) {
    return ledger_.sessions().at(job.session).requests.empty();
  };
  for (int step = 0; step < 20'000; ++step) {
    ASSERT_TRUE(std::ranges::any_of(jobs, is_answered)) << "every job waits, at step " << step;
    Job& job = jobs.at(random() % jobs.size());
    if (!is_answered(job)) continue;
    const Bytes has = job.region ? MiBOf(*job.region) : 0;
    if (!job.promise && !job.region) {
      job.size = 10 * (1 + random() % 8);
      job.promise = Promise(job.session, job.size, static_cast<std::int32_t>(random() % 2));
    } else if (job.promise && has < job.size) {
      const LeaseId draw = Draw(job.session, *job.promise, 10, job.region);
      job.region = job.region.value_or(draw);
    } else if (job.promise) {
      Give(job.session, *std::exchange(job.promise, std::nullopt));
    } else if (!std::exchange(job.leaving, true) || has > 10) {
      Shrink(job.session, *job.region, std::max<Bytes>(has - 10 * (random() % 2), 10));
    } else {
      Give(job.session, *job.region);
      job = {.session = job.session, .turns = job.turns + 1};
    }
    ASSERT_LE(LeasedMiB(kGpu0), 80);
    ASSERT_THAT(refusals_, IsEmpty());
    CheckInvariants(ledger_);
  }
  for (const Job& job : jobs) {
    EXPECT_GT(job.turns, 50);
    Kill(job.session);
  }
  CheckEmpty(ledger_);
}

}  // namespace
}  // namespace commpool::daemon
