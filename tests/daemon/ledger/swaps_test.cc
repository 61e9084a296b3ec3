// Jobs that switch as the library does, a step at a time in any order, on a host that is tight.
#include <random>

#include "tests/daemon/ledger/ledger_fixture.h"

namespace commpool::daemon {
namespace {

constexpr Bytes kLeadChunks = 4;

struct Setting {
  std::uint32_t ranks;
  bool by_quota;  // Quotas are what is tight, and not the limits.
};

class Swaps : public LedgerTest, public ::testing::WithParamInterface<Setting> {
 protected:
  enum class Phase { kOut, kArriving, kIn, kLeaving };

  struct Rank {
    SessionId session;
    PoolId gpu;
    Phase phase = Phase::kOut;
    LeaseId promise{};
    std::optional<LeaseId> region;
    Bytes resident = 0;  // In chunks.
    std::vector<LeaseId> parked;
    bool drawing = false;  // It has a chunk's new room, and has yet to give up the old.
  };

  struct Job {
    Bytes chunks;
    std::vector<Rank> ranks;
    int turns = 0;
    int stopped_for = 0;
  };

  bool IsAnswered(const Rank& rank) const {
    return ledger_.sessions().at(rank.session).requests.empty();
  }

  LeaseId Park(const Rank& rank, std::optional<LeaseId> promise) {
    return Ask(SessionRequest{.session = rank.session,
                              .pool = kHost,
                              .size = kChunk,
                              .timeout = kLong,
                              .kind = Kind::kParked,
                              .claim = promise,
                              .parked_from = rank.gpu});
  }

  // The ranks have met. All ask for the GPUs, or all for the host.
  void AskTogether(Job& job, bool departs) {
    const auto size = static_cast<std::uint32_t>(job.ranks.size());
    const Gang gang{size, ++tickets_};
    const Bytes all = job.chunks * kChunk;
    for (Rank& rank : job.ranks) {
      SessionRequest request{.session = rank.session,
                             .pool = departs ? kHost : rank.gpu,
                             .size = all,
                             .group = {.size = size},
                             .timeout = kLong,
                             .kind = Kind::kPromise,
                             .gang = gang,
                             .parked = departs ? 0 : all};
      if (departs) request.departure = {rank.gpu, all, kLeadChunks * kChunk};
      rank.promise = Ask(request);
      rank.phase = departs ? Phase::kLeaving : Phase::kArriving;
    }
  }

  void Arrive(const Job& job, Rank& rank) {
    if (std::exchange(rank.drawing, false)) {
      Give(rank.session, rank.parked.back());
      rank.parked.pop_back();
    } else if (rank.resident == job.chunks) {
      Give(rank.session, rank.promise);
      rank.phase = Phase::kIn;
    } else {
      rank.drawing = true;
      DrawOn(rank.promise, rank.session, rank.gpu, rank.region, ++rank.resident * kChunk);
    }
  }

  void Leave(Rank& rank) {
    if (!rank.region) {
      Give(rank.session, rank.promise);
      rank.phase = Phase::kOut;
      return;
    }
    const LeaseId region = *rank.region;
    if (std::exchange(rank.drawing, false)) --rank.resident;
    if (rank.resident == 0) {
      rank.region.reset();
      return Give(rank.session, region);
    }
    Ask(ResizeRequest{rank.session, region, rank.resident * kChunk, /*leaving=*/true});
    rank.parked.push_back(Park(rank, rank.promise));
    rank.drawing = true;
  }

  // Returns whether it could do anything.
  bool Step(Job& job, Rank& rank) {
    if (!IsAnswered(rank)) return false;
    if (rank.phase == Phase::kArriving) return Arrive(job, rank), true;
    if (rank.phase == Phase::kLeaving) return Leave(rank), true;
    if (std::ranges::count(job.ranks, rank.phase, &Rank::phase) < std::ssize(job.ranks))
      return false;
    job.turns += rank.phase == Phase::kIn ? 1 : 0;
    AskTogether(job, /*departs=*/rank.phase == Phase::kIn);
    return true;
  }

  // No two fit a GPU. The host has room for all but the smallest, and the lead.
  std::vector<Job> SetUpJobs() {
    const auto [ranks, by_quota] = GetParam();
    std::vector<Job> jobs = {{12}, {9}, {7}};
    const Bytes gpu = 12 * kChunk;
    const Bytes host = (12 + 9 + kLeadChunks) * ranks * kChunk;
    LedgerOptions options = TestOptions();
    for (PoolSpec& pool : options.pools)
      pool.limit = (pool.is_gpu ? gpu : host) * (by_quota ? 4 : 1);
    ledger_.Configure(options);
    for (const PoolId pool : {kHost, kGpu0, kGpu1}) {
      if (by_quota) ledger_.SetQuota(pool, "uid:7", pool == kHost ? host : gpu);
    }
    for (Job& job : jobs) {
      for (std::uint32_t number = 0; number < ranks; ++number) {
        const SessionId session = ledger_.OpenSession({++pids_, "uid:7"});
        Rank& rank = job.ranks.emplace_back(Rank{session, number == 0 ? kGpu0 : kGpu1});
        if (&job != &jobs.back()) {
          while (rank.parked.size() < job.chunks) rank.parked.push_back(Park(rank, std::nullopt));
          continue;
        }
        rank.resident = job.chunks;
        rank.phase = Phase::kIn;
        rank.region = Ask(SessionRequest{.session = session,
                                         .pool = rank.gpu,
                                         .size = job.chunks * kChunk,
                                         .kind = Kind::kRegion});
      }
    }
    return jobs;
  }

  std::uint64_t tickets_ = 0;
  int pids_ = 5000;
};

TEST_P(Swaps, EveryJobKeepsGettingTurnsAndNothingIsOverfilled) {
  std::vector<Job> jobs = SetUpJobs();
  const Bytes tightness = GetParam().by_quota ? 4 : 1;
  std::mt19937 random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  for (int step = 0, idle = 0; step < 20'000; ++step) {
    Job& job = jobs.at(random() % jobs.size());
    if (random() % 500 == 0) job.stopped_for = 40;
    // A drain of the host keeps nobody from leaving a GPU.
    if (random() % 300 == 0)
      ledger_.SetState(kHost, random() % 2 == 0 ? PoolState::kCordoned : PoolState::kOpen);
    if (job.stopped_for > 0) {
      --job.stopped_for;
      continue;
    }
    idle = Step(job, job.ranks.at(random() % job.ranks.size())) ? 0 : idle + 1;
    ASSERT_LT(idle, 500) << "every job waits, at step " << step;
    ASSERT_THAT(refusals_, ::testing::IsEmpty()) << refusals_.begin()->second.what();
    for (const Pool& pool : ledger_.pools())
      ASSERT_LE(pool.usage().leased * tightness, pool.spec().limit);
    // As the library does with the slabs that the daemon wants back.
    for (const auto& [id, session] : ledger_.sessions())
      ledger_.Unmap(id, ledger_.pool(kHost).mappings().UnwantedOf(id));
    FinishWork();
  }
  for (const Job& job : jobs) EXPECT_GT(job.turns, 15);
}

INSTANTIATE_TEST_SUITE_P(, Swaps,
                         ::testing::Values(Setting{1, false}, Setting{2, false}, Setting{1, true},
                                           Setting{2, true}),
                         [](const auto& each) {
                           return Cat(each.param.ranks, "_ranks_by_",
                                      each.param.by_quota ? "quota" : "limit");
                         });

}  // namespace
}  // namespace commpool::daemon
