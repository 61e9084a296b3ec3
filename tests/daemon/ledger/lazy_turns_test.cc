// Jobs that take lazy turns as the library does, a step at a time in any order, with stalls and
// deaths. The host has room for all, and swaps_test.cc has the case in which it does not.
#include <random>

#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

constexpr Bytes kChunksOfGpu = 16;

class LazyTurns : public LedgerTest, public ::testing::WithParamInterface<int> {
 protected:
  enum class Phase { kOut, kWaiting, kArriving, kIn };

  // Sizes are in chunks.
  struct Rank {
    SessionId session;
    PoolId gpu;
    LeaseId promise{};
    std::optional<LeaseId> region;
    Bytes resident = 0;
    Bytes heard = 0;  // What it was asked for, which may be out of date by the time that it acts.
    Bytes leaving = 0;
  };

  struct Job {
    Bytes chunks = 0;
    std::vector<Rank> ranks;
    Phase phase = Phase::kOut;
    int stopped_for = 0;
    int turn_at = 0;  // The step of its latest turn, or of its start.
  };

  Bytes Below(Bytes bound) { return random_() % bound; }

  Job NewJob(int step) {
    Job job{.chunks = 1 + Below(kChunksOfGpu), .turn_at = step};
    const std::vector<std::vector<PoolId>> layouts = {{kGpu0}, {kGpu1}, {kGpu0, kGpu1}};
    for (const PoolId gpu : layouts[Below(layouts.size())])
      job.ranks.push_back({ledger_.OpenSession({++pids_, "uid:7"}), gpu});
    return job;
  }

  bool IsAnswered(const Rank& rank) const {
    return ledger_.sessions().at(rank.session).requests.empty();
  }

  Bytes AskedOf(const Rank& rank) const {
    const auto found = ledger_.asks().find({rank.session, rank.gpu});
    return found == ledger_.asks().end() ? 0 : found->second / kChunk;
  }

  void Lend(Rank& rank) {
    if (!rank.region) return;
    if (rank.resident == 0) return Give(rank.session, *std::exchange(rank.region, std::nullopt));
    Ask(ResizeRequest{.session = rank.session,
                      .lease = *rank.region,
                      .size = rank.resident * kChunk,
                      .leaving = rank.leaving > 0,
                      .staying = rank.leaving > 0 ? (rank.resident - rank.leaving) * kChunk : 0,
                      .lazy = true});
  }

  // What the thread that lends does next. It has the region to itself while chunks are leaving.
  void Serve(Rank& rank) {
    if (rank.leaving > 0) {
      --rank.leaving;
      --rank.resident;
      ++moved_;
    } else if (rank.heard > 0) {
      rank.leaving = std::min(std::exchange(rank.heard, 0), rank.resident);
    } else {
      rank.heard = AskedOf(rank);
      return;
    }
    Lend(rank);
  }

  void Take(Job& job) {
    const auto size = static_cast<std::uint32_t>(job.ranks.size());
    const Gang gang{size, ++tickets_};
    for (Rank& rank : job.ranks) {
      rank.promise = Ask(SessionRequest{.session = rank.session,
                                        .pool = rank.gpu,
                                        .size = job.chunks * kChunk,
                                        .group = {.size = size},
                                        .timeout = kLong,
                                        .kind = Kind::kPromise,
                                        .gang = gang,
                                        .lazy_regions = {Number(rank.session)},
                                        .sole = size > 1});
    }
    job.phase = Phase::kWaiting;
  }

  Bytes PromisedTo(const Rank& rank) const {
    return State(rank.promise) ? ledger_.FindLease(rank.promise).size / kChunk : 0;
  }

  void EndTake(Job& job, Phase next) {
    for (Rank& rank : job.ranks) {
      rank.heard = 0;
      if (State(rank.promise)) Give(rank.session, rank.promise);
      if (next == Phase::kOut) Lend(rank);
    }
    job.phase = next;
  }

  void Draw(Rank& rank) {
    DrawOn(rank.promise, rank.session, rank.gpu, rank.region, ++rank.resident * kChunk,
           {.id = Number(rank.session)});
  }

  void Step(Job& job, int step) {
    Rank& rank = job.ranks.at(Below(job.ranks.size()));
    const auto all = [&](const auto& holds) { return std::ranges::all_of(job.ranks, holds); };
    const bool answered = all([&](const Rank& each) { return IsAnswered(each); });
    const bool settled = all([](const Rank& each) { return each.leaving == 0; });
    if (job.phase == Phase::kIn) {
      const auto wanted = [&](const Rank& each) {
        return ledger_.IsWanted(each.session, each.gpu);
      };
      job.turn_at = step;
      if (std::ranges::any_of(job.ranks, wanted) || Below(50) == 0) EndTake(job, Phase::kOut);
    } else if (job.phase == Phase::kArriving) {
      if (rank.resident < job.chunks && IsAnswered(rank)) return Draw(rank);
      if (answered && all([&](const Rank& each) { return each.resident == job.chunks; }))
        EndTake(job, Phase::kIn);
    } else if (Below(4) > 0 || !settled) {
      Serve(rank);
    } else if (job.phase == Phase::kOut) {
      Take(job);
    } else if (answered) {
      // A chunk may have been given up just as the turn was granted, and then it asks again.
      job.phase = Phase::kArriving;
      if (!all([&](const Rank& each) { return each.resident + PromisedTo(each) >= job.chunks; }))
        EndTake(job, Phase::kOut);
    }
  }

  // Nobody is asked for more than it has, nor for anything that the waiters could do without.
  void CheckAsks(const std::vector<Job>& jobs, PoolId gpu) {
    Bytes asked = 0;
    Bytes needed = 0;
    for (const Job& job : jobs) {
      for (const Rank& rank : job.ranks) {
        if (rank.gpu != gpu) continue;
        ASSERT_LE(AskedOf(rank), rank.resident - rank.leaving);
        ASSERT_TRUE(AskedOf(rank) == 0 || job.phase != Phase::kIn);
        asked += AskedOf(rank);
        const bool stays = job.phase != Phase::kOut;
        needed += stays ? job.chunks : rank.resident - rank.leaving;
      }
    }
    ASSERT_LE(asked, needed - std::min(needed, kChunksOfGpu));
  }

  std::mt19937 random_{static_cast<std::uint32_t>(GetParam())};
  std::uint64_t tickets_ = 0;
  int pids_ = 5000;
  Bytes moved_ = 0;
};

TEST_P(LazyTurns, NoJobStarvesNothingIsOverfilledAndOnlyAShortfallIsAskedFor) {
  LedgerOptions options = TestOptions();
  for (PoolSpec& pool : options.pools) pool.limit = kChunksOfGpu * kChunk;
  ledger_.Configure(options);
  std::vector<Job> jobs(3 + Below(3));
  for (Job& job : jobs) job = NewJob(0);

  for (int step = 0; step < 20'000; ++step) {
    Job& job = jobs.at(Below(jobs.size()));
    if (Below(500) == 0) job.stopped_for = 40;
    if (Below(700) == 0) {
      for (const Rank& rank : job.ranks) Kill(rank.session);
      refusals_.clear();
      job = NewJob(step);
    }
    if (job.stopped_for > 0) {
      --job.stopped_for;
      continue;
    }
    Step(job, step);
    ASSERT_LT(step - job.turn_at, 4000) << "a job starves, at step " << step;
    ASSERT_THAT(refusals_, ::testing::IsEmpty()) << refusals_.begin()->second.what();
    for (const PoolId gpu : {kGpu0, kGpu1}) {
      ASSERT_LE(LeasedMiB(gpu) * kMiB, kChunksOfGpu * kChunk);
      ASSERT_NO_FATAL_FAILURE(CheckAsks(jobs, gpu)) << "at step " << step;
    }
    if (step % 64 == 0) CheckInvariants(ledger_);
  }
  EXPECT_GT(moved_, 100U);

  while (!ledger_.sessions().empty()) Kill(ledger_.sessions().begin()->first);
  CheckEmpty(ledger_);
}

INSTANTIATE_TEST_SUITE_P(Seeds, LazyTurns, ::testing::Range(0, 8));

}  // namespace
}  // namespace commpool::daemon
