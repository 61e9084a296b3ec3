#include "client/src/turn/turn.h"

#include "client/src/base/full_device.h"
#include "client/src/collective/admission.h"
#include "client/src/turn/offload.h"

namespace commpool::client {
namespace {

// Its own, or else that of its first group or region.
std::string JobOf(const TurnConfig& turn) {
  if (!turn.job.empty()) return turn.job;
  if (!turn.groups.empty()) return turn.groups.front()->label().job;
  return turn.regions.empty() ? "" : turn.regions.front()->source().label.job;
}

// Has the ranks meet as `leader`'s do. A rank that is alone needs nothing of its group for that.
void Meet(Group* leader, const Deadline& deadline, const std::function<void(Agreement&)>& work) {
  if (leader != nullptr && leader->has_peers()) return leader->Meet(deadline.left(), work);
  std::optional<Closable> closable;
  if (leader != nullptr) {
    closable.emplace(leader->closed, "the group");
    Closable::Check();
  }
  Agreement alone;
  work(alone);
}

// The parked chunks come first, since the process that is leaving waits for their host slabs.
std::vector<Switch> MoveIn(std::span<const Region::Access* const> regions,
                           const std::map<std::string, Hold>& promises, const Deadline& deadline) {
  std::vector<Switch> switches(regions.size(), {.resumed = true, .wait = deadline.passed()});
  for (const bool parked : {true, false}) {
    for (std::size_t i = 0; i < regions.size(); ++i) {
      Chunks& chunks = regions[i]->chunks();
      const Hold& promise = promises.at(chunks.source().pool);
      const Seconds start = deadline.passed();
      if (parked) {
        switches[i].copied = chunks.Unpark(promise, deadline);
      } else {
        chunks.FillWithZeros(promise, deadline);
      }
      switches[i].copy += deadline.passed() - start;
    }
  }
  return switches;
}

// After a failed take. A region that finds no room on the host keeps the chunks that it has.
void GoBack(std::span<const Region::Access* const> regions) noexcept {
  for (const Region::Access* region : regions) {
    try {
      Chunks& chunks = region->chunks();
      chunks.Synchronize();
      if (region->config().gpu || !region->state().kept) chunks.Vacate(region->state().kept);
      chunks.SetLeaving(false);
      if (!chunks.source().session->reachable()) continue;
      Offload offload({&region, 1}, std::nullopt, Deadline({}));
      offload.Prepare({}, [] {});
      offload.Run();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has its error.
    }
  }
}

// Adds to the advice for each region that is neither all in nor all out.
Failure NoteHalfway(const Failure& failure, std::span<const Region::Access* const> regions) {
  std::string advice(failure.advice());
  for (const Region::Access* region : regions) {
    const Chunks::Totals totals = region->chunks().Count();
    if (!region->state().suspended || !region->config().gpu || totals.resident == 0) continue;
    advice += Cat(advice.empty() ? "" : " ", "Region ", region->config().label.name,
                  " is suspended, with ", FormatBytes(totals.resident), " of its ",
                  FormatBytes(totals.all),
                  " still on the GPU. Nothing is lost: suspend or resume it again.");
  }
  return failure.WithAdvice(advice);
}

}  // namespace

// The turn, and those of its regions that have to move, to one thread alone.
class Turn::Call {
 public:
  Call(Turn& turn, const Deadline& deadline, const std::function<bool(Region&)>& moves)
      : deadline_(deadline) {
    passes_.push_back(turn.gate_.Pass(turn.mutex_, {}));
    for (const auto& region : turn.config_.regions) {
      region->CheckOpen();
      Region::Access& access = accesses_.emplace_back(*region);
      if (!moves(*region)) continue;
      passes_.push_back(access.BeginSwitch(deadline.left()));
      moving_.push_back(&access);
    }
    for (Region::Access* access : moving_) access->Enter(deadline.left());
  }

  // Between these two the regions serve other threads, except to suspend or resume.
  void StepOut() {
    inside_ = false;
    for (Region::Access* access : moving_) access->Leave();
    for (std::size_t i = waits_.size(); i < moving_.size(); ++i)
      waits_.push_back(moving_[i]->NoteWait(deadline_.left()));
  }
  void StepIn() {
    for (Region::Access* access : moving_) access->Enter(StallLimit(deadline_));
    inside_ = true;
  }
  bool inside() const { return inside_; }
  // From the first StepOut() until this, the call counts as waiting for room.
  void EndWait() { waits_.clear(); }

  // All that move, or only those that are suspended or that are not.
  Regions regions(std::optional<bool> suspended = std::nullopt) const {
    Regions found;
    for (const Region::Access* access : moving_) {
      if (suspended.value_or(access->state().suspended) == access->state().suspended)
        found.push_back(access);
    }
    return found;
  }

 private:
  const Deadline& deadline_;
  std::vector<ScopeGuard> passes_;
  std::vector<ScopeGuard> waits_;
  std::list<Region::Access> accesses_;
  std::vector<Region::Access*> moving_;
  bool inside_ = true;
  const ScopeGuard unwind_{[this] {
    while (!accesses_.empty()) accesses_.pop_back();  // They nest.
  }};
};

Turn::Turn(std::shared_ptr<Session> session, TurnConfig config)
    : session_(std::move(session)), config_(std::move(config)) {
  for (const auto& region : config_.regions) pools_.insert(region->source().pool);
  for (const Group* group : config_.groups) pools_.insert(group->pool().name);
  if (config_.extra > 0) pools_.insert(config_.extra_pool.name);
}

void Turn::Take(Seconds timeout) {
  const Deadline deadline(timeout);
  Call call(*this, deadline, [](Region& region) { return region.Stats().suspended != 0; });
  const Regions regions = call.regions(/*suspended=*/true);
  Group* const leader = config_.groups.empty() ? nullptr : config_.groups.front();
  std::map<std::string, Bytes> beside;
  for (Group* group : config_.groups) beside[group->pool().name] += group->Stats().suspended_bytes;
  const Bytes extra =
      extra_ || config_.extra == 0 ? 0 : RoundUp(config_.extra, config_.extra_pool.granularity);
  beside[config_.extra_pool.name] += extra;
  // The application's cache may be where the chunks are to go.
  if (const auto handler = full_device_handler.load(); handler != nullptr && !regions.empty())
    handler();

  Promises promises =
      GetPromises(regions, leader, std::move(beside), deadline, [&] { call.StepOut(); });
  call.EndWait();
  Hold claim;
  std::vector<Switch> switches;
  std::vector<Group*> resumed;
  try {
    const auto move_in = [&] {
      call.StepIn();
      switches = MoveIn(regions, promises, deadline);
      if (extra == 0) return;
      const std::string& pool = config_.extra_pool.name;
      claim = session_->Claim(pool, extra, {.job = JobOf(config_)}, {.source = &promises.at(pool)},
                              StallLimit(deadline));
    };
    Meet(leader, deadline, [&](Agreement& agreement) {
      agreement.Gather({.operation = Operation::kTakeTurn}, move_in, timeout);
    });
    for (Group* group : config_.groups) {
      if (group->Resume(StallLimit(deadline), &promises.at(group->pool().name)))
        resumed.push_back(group);
    }
  } catch (const Failure& failure) {
    if (!call.inside()) throw;  // Nothing has moved.
    promises.clear();
    claim = {};
    GoBack(regions);
    for (Group* group : resumed) group->Suspend();
    throw NoteHalfway(failure, regions);
  }
  for (std::size_t i = 0; i < regions.size(); ++i)
    regions[i]->state() = {.new_switch = switches[i]};
  if (!claim) return;
  extra_ = std::make_shared<Hold>(std::move(claim));
  for (const auto& region : config_.regions) {
    if (region->source().pool == config_.extra_pool.name) region->SetSpareRoom(extra_);
  }
}

// One pool at a time, in the order of their names, so that two turns cannot wait for each other.
Turn::Promises Turn::GetPromises(const Regions& regions, Group* leader,
                                 std::map<std::string, Bytes> sizes, const Deadline& deadline,
                                 const std::function<void()>& before_wait) {
  std::map<std::string, Bytes> parked;
  for (const Region::Access* region : regions) {
    const Chunks::Source& source = region->chunks().source();
    const Chunks::Totals totals = region->chunks().Count();
    sizes[source.pool] += totals.all - totals.resident;
    if (!source.frozen) parked[source.pool] += totals.only_parked;
  }
  GroupLabel label = leader != nullptr ? leader->label() : GroupLabel{};
  if (leader == nullptr && !regions.empty()) label = regions.front()->config().label;
  label.job = JobOf(config_);
  label.id = 0;
  before_wait();

  Promises promises;
  for (const std::string& pool : pools_) {
    const auto ask = [&](Gang gang, Seconds timeout) {
      const ClaimTerms terms{.gang = gang,
                             .use = ClaimUse::kPromise,
                             .priority = config_.priority,
                             .parked = parked[pool]};
      return session_->Claim(pool, sizes[pool], label, terms, timeout);
    };
    Meet(leader, deadline, [&](Agreement& agreement) {
      promises[pool] = AdmitTogether(agreement, Operation::kTakeTurn, ask, deadline.left());
    });
  }
  return promises;
}

void Turn::Release(Ranks ranks, std::optional<bool> keep, Seconds timeout) {
  const Deadline deadline(timeout);
  Call call(*this, deadline, [](Region& region) {
    const commpool_region_stats stats = region.Stats();
    return stats.suspended == 0 || (region.source().gpu && stats.resident_bytes > 0);
  });
  const Regions were_resident = call.regions(/*suspended=*/false);
  std::vector<Group*> groups = config_.groups;
  if (ranks == Ranks::kAlone)
    std::erase_if(groups, [](Group* group) { return group->label().size > 1; });
  std::map<std::string, Bytes> beside;
  for (Group* group : groups) beside[group->pool().name] += group->Stats().reserved_bytes;
  if (extra_) beside[config_.extra_pool.name] += extra_->size();

  Offload offload(call.regions(), keep, deadline);
  const auto pause = [&] {
    call.StepOut();
    std::this_thread::sleep_for(RunningTimeout::kSlice / 5);
    CheckInterrupt();
    call.StepIn();
  };
  Meet(groups.empty() ? nullptr : groups.front(), deadline, [&](Agreement& agreement) {
    agreement.Gather(
        {.operation = Operation::kReleaseTurn}, [&] { offload.Prepare(beside, pause); }, timeout);
  });
  call.EndWait();
  for (Group* group : groups) group->Suspend(deadline.left());
  extra_.reset();
  try {
    offload.Run();
  } catch (const Failure& failure) {
    TakeBack(were_resident);
    throw NoteHalfway(failure, call.regions());
  }
}

// After a failed release, if nobody has been given the room meanwhile.
void Turn::TakeBack(const Regions& regions) noexcept {
  if (!session_->reachable()) return;
  try {
    const Deadline at_once({});
    MoveIn(regions, GetPromises(regions, nullptr, {}, at_once, [] {}), at_once);
    for (const Region::Access* region : regions) region->state() = {};
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has its error.
  }
}

bool Turn::IsWanted() const {
  return std::ranges::any_of(
      pools_, [&](const std::string& pool) { return session_->GetDemand(pool, 0).wanted; });
}

}  // namespace commpool::client
