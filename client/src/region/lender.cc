#include "client/src/region/lender.h"

#include <algorithm>
#include <list>
#include <map>

#include "client/src/region/offload.h"

namespace commpool::client {

// The thread shares it, since the last reference to a region, and so to the Lender, can be its own.
class Lender::Worker {
 public:
  explicit Worker(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  void Add(const std::shared_ptr<Region>& region, const std::function<void()>& start) {
    const MutexLock lock(mutex_);
    regions_.insert_or_assign(region->source().label.id, region);
    if (!started_) start();
    started_ = true;
  }

  void End() { ended_ = true; }

  void Run() {
    const NoInterruptHandler not_the_applications_thread;
    const Closable closable(ended_, "the session");
    while (!ended_ && !Exiting()) {
      try {
        const Demand demand = session_->AwaitDemand();
        if (demand.asked == 0 || Serve(demand.pool, demand.asked)) continue;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the waiter gets the error.
      }
      if (!ended_) std::this_thread::sleep_for(RunningTimeout::kSlice);
    }
  }

 private:
  static constexpr Seconds kForEver = std::chrono::days(365);

  // Those of some regions that have chunks to lend, to this thread alone.
  class Lending {
   public:
    explicit Lending(const std::vector<std::shared_ptr<Region>>& regions) {
      for (const std::shared_ptr<Region>& region : regions) {
        Region::Access& access = accesses_.emplace_back(*region);
        access.Enter(RunningTimeout::kSlice);
        if (access.chunks().lazy()) parts.push_back({&access, access.state().kept});
      }
    }
    Lending(const Lending&) = delete;

    std::vector<Offload::Part> parts;

   private:
    std::list<Region::Access> accesses_;
    const ScopeGuard unwind_{[this] {
      while (!accesses_.empty()) accesses_.pop_back();  // They nest.
    }};
  };

  std::vector<std::shared_ptr<Region>> RegionsOf(const std::string& pool) {
    std::vector<std::shared_ptr<Region>> alive;
    const MutexLock lock(mutex_);
    std::erase_if(regions_, [](const auto& entry) { return entry.second.expired(); });
    for (const auto& [id, weak] : regions_) {
      if (auto region = weak.lock(); region && region->source().pool == pool)
        alive.push_back(std::move(region));
    }
    return alive;
  }

  // The waiter may be a turn of this very process, so one that is being taken comes last.
  static std::vector<std::shared_ptr<Region>> Choose(
      const std::vector<std::shared_ptr<Region>>& all, Bytes asked) {
    std::vector<std::shared_ptr<Region>> chosen;
    Bytes found = 0;
    for (const bool switching : {false, true}) {
      if (found >= asked) break;
      for (const std::shared_ptr<Region>& region : all) {
        const commpool_region_stats stats = region->Stats();
        if (stats.lazy == 0 || region->IsSwitching() != switching ||
            std::ranges::count(chosen, region) > 0)
          continue;
        chosen.push_back(region);
        found += stats.resident_bytes;
      }
    }
    return chosen;
  }

  // Returns whether it has given anything up. The regions are free while it waits for the host, so
  // that their process can take its turn back.
  bool Serve(const std::string& pool, Bytes asked) {
    const std::vector<std::shared_ptr<Region>> all = RegionsOf(pool);
    const std::vector<std::shared_ptr<Region>> regions = Choose(all, asked);
    if (regions.empty()) {  // A daemon that restarts can hear of a take too late.
      for (const std::shared_ptr<Region>& region : all)
        region->WithChunks([](Chunks& chunks) { chunks.SetState({.lazy = chunks.lazy()}); });
      return false;
    }
    const Deadline deadline({});
    Departure departure;
    Bytes parking = 0;
    GroupLabel label;
    {
      const Lending lending(regions);
      const Offload plan(lending.parts, pool, asked);
      if (plan.leaving() == 0) return false;
      departure = plan.DepartureWith(0);
      parking = plan.parking();
      label = lending.parts.front().region->config().label;
    }
    departure.asked = true;
    const Bytes returning =
        parking > 0 ? session_->GetDemand(pool, departure.leaving).returning : 0;
    const Hold promise = session_->Claim(
        "host", parking, label, {.use = ClaimUse::kPromise, .departure = departure}, kForEver);

    const Lending lending(regions);
    Offload offload(lending.parts, pool, asked);
    offload.Begin(/*lazy=*/true, deadline.passed());
    offload.Drop();
    try {
      offload.Copy(promise, returning, deadline);
    } catch (const std::exception&) {
      for (const Offload::Part& part : lending.parts) part.region->Lend();
      throw;
    }
    return true;
  }

  const std::shared_ptr<Session> session_;
  std::atomic<bool> ended_{false};
  Mutex mutex_;
  bool started_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::map<std::uint64_t, std::weak_ptr<Region>> regions_ COMMPOOL_GUARDED_BY(mutex_);
};

Lender::Lender(std::shared_ptr<Session> session)
    : worker_(std::make_shared<Worker>(std::move(session))) {}

Lender::~Lender() { worker_->End(); }

void Lender::Add(const std::shared_ptr<Region>& region) {
  worker_->Add(region, [this] {
    StartQuietThread("commpool-lend", [worker = worker_] { worker->Run(); }).detach();
  });
}

}  // namespace commpool::client
