#include "client/src/turn/turn.h"

#include "client/src/base/full_device.h"
#include "client/src/collective/admission.h"
#include "client/src/region/offload.h"

namespace commpool::client {
namespace {

// How long the ranks of a release with no timeout have to reach the daemon.
constexpr Seconds kBriefWait{0.5};
// The lender may be in the middle of a copy.
constexpr Seconds kLeastStepIn{10};
// How often a take asks again for room that was promised and did not come.
constexpr int kMostTries = 64;

// Its own, or else that of its first group or region.
std::string JobOf(const TurnConfig& turn) {
  if (!turn.job.empty()) return turn.job;
  if (!turn.groups.empty()) return turn.groups.front()->label().job;
  return turn.regions.empty() ? "" : turn.regions.front()->source().label.job;
}

// What operators see its promises under.
GroupLabel LabelOf(const TurnConfig& turn, const Group* leader,
                   std::span<const Region::Access* const> regions) {
  GroupLabel label = leader != nullptr ? leader->label() : GroupLabel{};
  if (leader == nullptr && !regions.empty()) label = regions.front()->config().label;
  return {.name = label.name, .job = JobOf(turn), .rank = label.rank, .size = label.size};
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
        chunks.Fill(!regions[i]->state().kept, promise, deadline);
      }
      switches[i].copy += deadline.passed() - start;
    }
  }
  return switches;
}

// What the daemon tells a release that names no timeout, if its ranks did not have to meet there.
Failure AsIfAtOnce(const Failure& failure) {
  if (failure.code() != Code::kTimeout) return failure;
  return Failure(Code::kOutOfMemory, failure.cause())
      .WithAdvice("Pass timeout= to wait, or raise the limit.");
}

// After a failed take. What finds no room on the host stays, and can be asked for.
void GoBack(std::span<const Region::Access* const> regions) {
  const NoInterruptHandler even_after_ctrl_c;
  for (const Region::Access* region : regions) {
    const Chunks::Source& source = region->chunks().source();
    const Offload::Part part{region, region->state().kept};
    try {
      Offload offload({&part, 1}, source.pool, Offload::kAll);
      if (offload.leaving() == 0) continue;
      if (offload.parking() > 0) source.session->AwaitDaemon(RunningTimeout::kSlice);
      const ClaimTerms terms{.use = ClaimUse::kPromise, .departure = offload.DepartureWith(0)};
      const Hold promise =
          source.session->Claim("host", offload.parking(), source.label, terms, {});
      offload.Begin(/*lazy=*/false, {});
      offload.Drop();
      offload.Copy(promise, 0, Deadline({}));
    } catch (const std::exception&) {  // The caller has its error.
      region->Lend();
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
    StepIn();
  }

  // Between these two the regions serve other threads, except to suspend or resume.
  void StepOut() {
    inside_ = false;
    for (Region::Access* access : moving_) access->Leave();
    for (std::size_t i = waits_.size(); i < moving_.size(); ++i)
      waits_.push_back(moving_[i]->NoteWait(deadline_.left()));
  }
  void StepIn() {
    if (inside_) return;
    for (Region::Access* access : moving_) access->Enter(std::max(deadline_.left(), kLeastStepIn));
    inside_ = true;
  }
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
  bool inside_ = false;
  const ScopeGuard unwind_{[this] {
    while (!accesses_.empty()) accesses_.pop_back();  // They nest.
  }};
};

Turn::Turn(std::shared_ptr<Session> session, TurnConfig config)
    : session_(std::move(session)), config_(std::move(config)) {
  for (const auto& region : config_.regions) pools_.insert(region->source().pool);
  for (const Group* group : config_.groups) pools_.insert(group->pool().name);
  if (!config_.extra_pool.name.empty()) pools_.insert(config_.extra_pool.name);
}

void Turn::Resize(Bytes extra, Bytes size) {
  const ScopeGuard pass = gate_.Pass(mutex_, {});
  if (config_.extra_pool.name.empty())
    throw Failure(Code::kFailedPrecondition, "the turn was opened with no extra room and no size");
  config_.extra = extra;
  config_.size = size;
  ceiling_.reset();
}

// Of the extra room's pool, whether or not they are suspended.
Bytes Turn::BytesOfParts() const {
  Bytes total = 0;
  for (const auto& region : config_.regions) {
    if (region->source().pool == config_.extra_pool.name) total += region->Stats().size_bytes;
  }
  for (Group* group : config_.groups) {
    const commpool_stats stats = group->Stats();
    if (group->pool().name == config_.extra_pool.name)
      total += stats.reserved_bytes + stats.suspended_bytes;
  }
  return total;
}

// What a take has yet to claim. For the whole pool, the least that will do.
Bytes Turn::ExtraBytes() const {
  if (extra_ || !has_extra()) return 0;
  const Bytes granularity = config_.extra_pool.granularity;
  if (config_.size == kWholePool) return granularity;
  const Bytes all =
      config_.size > 0 ? std::min(config_.size, whole_) : ceiling_.value_or(kWholePool);
  const Bytes left = all - std::min(all, BytesOfParts());
  const Bytes extra = RoundUp(config_.size > 0 ? left : std::min(left, config_.extra), granularity);
  return config_.sole ? std::max(extra, granularity) : extra;  // The daemon needs a lease to mark.
}

void Turn::Take(Seconds timeout) {
  const Deadline deadline(timeout);
  // Two jobs that began resident could each wait for the other's room, unless they lend their own.
  const bool lends = config_.lazy && !ever_held_ && timeout > Seconds::zero();
  Call call(*this, deadline,
            [&](Region& region) { return lends || region.Stats().suspended != 0; });
  for (const Region::Access* region : call.regions(/*suspended=*/false)) {
    region->chunks().Synchronize();
    region->state() = {.suspended = true};
    region->Lend();
  }
  const Regions regions = call.regions(/*suspended=*/true);
  // The application's cache may be where the chunks are to go.
  const auto lacks = [](const Region::Access* region) {
    return region->chunks().Count().resident < region->chunks().Count().all;
  };
  if (const auto handler = full_device_handler.load();
      handler && std::ranges::any_of(regions, lacks))
    handler();
  for (int tries = 1; !Arrive(call, regions, config_.groups, deadline, tries < kMostTries);)
    ++tries;
}

bool Turn::Arrive(Call& call, const Regions& regions, const std::vector<Group*>& groups,
                  const Deadline& deadline, bool may_ask_again) {
  Group* const leader = groups.empty() ? nullptr : groups.front();
  const std::string& extra_pool = config_.extra_pool.name;
  std::map<std::string, Bytes> beside;
  for (Group* group : groups) beside[group->pool().name] += group->Stats().suspended_bytes;
  const Bytes for_groups = beside[extra_pool];
  const Bytes extra = ExtraBytes();
  beside[extra_pool] += extra;

  Promises promises;
  try {
    promises = GetPromises(regions, leader, beside, deadline, [&] { call.StepOut(); });
  } catch (const Failure&) {
    call.StepIn();
    for (const Region::Access* region : regions) region->Lend();  // A grant may have come too late.
    throw;
  }
  call.EndWait();
  Hold claim;
  std::vector<Switch> switches;
  std::vector<Group*> resumed;
  const auto move_in = [&] {
    call.StepIn();
    for (const Region::Access* region : regions) {
      const Chunks::Totals& totals = region->chunks().Count();
      beside[region->chunks().source().pool] += totals.all - totals.resident;
      region->chunks().NoteKept();
    }
    for (const auto& [pool, promise] : promises) {
      if (promise.size() < beside[pool])
        throw Failure(Code::kUnavailable, "some of the turn was given up just as it was granted");
    }
    switches = MoveIn(regions, promises, deadline);
    if (extra == 0) return;
    const Hold& promise = promises.at(extra_pool);
    claim = session_->Claim(extra_pool,
                            config_.size == kWholePool ? promise.size() - for_groups : extra,
                            {.job = JobOf(config_)}, {.source = &promise}, StallLimit(deadline));
  };
  try {
    Meet(leader, deadline, [&](Agreement& agreement) {
      agreement.Gather({.operation = Operation::kTakeTurn}, move_in, deadline.left());
    });
    for (Group* group : groups) {
      if (group->Resume(StallLimit(deadline), &promises.at(group->pool().name)))
        resumed.push_back(group);
    }
  } catch (const Failure& failure) {
    promises.clear();
    claim = {};
    call.StepIn();
    // Every rank has the same code, and none reads a clock, so all try again or none does.
    const bool again = failure.code() == Code::kUnavailable && may_ask_again;
    if (again || config_.lazy) {
      for (const Region::Access* region : regions) region->Lend();
    } else {
      GoBack(regions);
    }
    for (Group* group : resumed) group->Suspend();
    if (again) return false;
    throw NoteHalfway(failure, regions);
  }
  for (std::size_t i = 0; i < regions.size(); ++i) {
    regions[i]->state() = {.new_switch = switches[i]};
    regions[i]->chunks().Skip({});
  }
  ever_held_ = true;
  if (extra_ || !has_extra()) return true;
  extra_taken_ = claim.size();
  if (config_.size == kWholePool) whole_ = BytesOfParts() + extra_taken_;
  Claim room = claim ? Claim(std::move(claim))
                     : Claim(session_, extra_pool, {.job = JobOf(config_)}, ClaimUse::kPlain);
  extra_ = std::make_shared<SpareRoom>(std::move(room));
  for (const auto& region : config_.regions) {
    if (region->source().pool == extra_pool) region->SetSpareRoom(extra_, config_.size > 0);
  }
  return true;
}

// One pool at a time, in the order of their names, so that two turns cannot wait for each other.
Turn::Promises Turn::GetPromises(const Regions& regions, Group* leader,
                                 std::map<std::string, Bytes> sizes, const Deadline& deadline,
                                 const std::function<void()>& before_wait) {
  std::map<std::string, ClaimTerms> terms;
  for (const Region::Access* region : regions) {
    const Chunks::Source& source = region->chunks().source();
    const Chunks::Totals totals = region->chunks().Count();
    const bool lazy = region->chunks().lazy() && totals.resident > 0;
    sizes[source.pool] += totals.all - (lazy ? 0 : totals.resident);
    if (lazy) terms[source.pool].lazy_regions.push_back(source.label.id);
    if (!source.frozen) terms[source.pool].parked += totals.only_parked;
  }
  if (!extra_ && has_extra()) {
    terms[config_.extra_pool.name].whole = config_.size == kWholePool;
    terms[config_.extra_pool.name].sole = config_.sole;
  }
  const GroupLabel label = LabelOf(config_, leader, regions);
  before_wait();

  Promises promises;
  for (const std::string& pool : pools_) {
    const auto ask = [&](Gang gang, Seconds timeout) {
      ClaimTerms& own = terms[pool];
      own.gang = gang;
      own.use = ClaimUse::kPromise;
      own.priority = config_.priority;
      return session_->Claim(pool, sizes[pool], label, own, timeout);
    };
    Meet(leader, deadline, [&](Agreement& agreement) {
      promises[pool] = AdmitTogether(agreement, Operation::kTakeTurn, ask, deadline.left());
    });
  }
  return promises;
}

void Turn::Release(Ranks ranks, std::optional<bool> keep, Seconds timeout) {
  const Deadline deadline(timeout);
  Call call(*this, deadline, [this](Region& region) {
    const commpool_region_stats stats = region.Stats();
    return stats.suspended == 0 || (!config_.lazy && stats.lazy != 0);
  });
  std::vector<Group*> groups = config_.groups;
  if (ranks == Ranks::kAlone)
    std::erase_if(groups, [](Group* group) { return group->label().size > 1; });
  try {
    Depart(call, groups, keep, deadline);
  } catch (...) {
    call.StepIn();
    for (const Region::Access* region : call.regions(/*suspended=*/false))
      region->chunks().Skip({});
    throw;
  }
}

void Turn::Depart(Call& call, const std::vector<Group*>& groups, std::optional<bool> keep,
                  const Deadline& deadline) {
  Group* const leader = groups.empty() ? nullptr : groups.front();
  const Regions were_resident = call.regions(/*suspended=*/false);
  std::vector<Offload::Part> parts;
  for (const Region::Access* region : call.regions()) {
    const Region::State& state = region->state();
    if (config_.lazy) region->PrepareToLend();
    // One that is held lazily goes on as it began.
    parts.push_back({region, state.suspended ? state.kept : keep.value_or(region->config().keep)});
  }
  const Bytes amount = config_.lazy ? 0 : Offload::kAll;
  const auto synchronize = [&] {
    call.StepIn();
    for (const Region::Access* region : were_resident) region->chunks().Synchronize();
  };
  std::map<std::string, Bytes> beside;
  std::vector<Group*> were_running;
  for (Group* group : groups) beside[group->pool().name] += group->Stats().reserved_bytes;
  if (extra_) beside[config_.extra_pool.name] += extra_->claim.size();

  // The host's room, for all ranks or for none.
  Promises promises;
  std::map<std::string, Bytes> returning;
  const GroupLabel label = LabelOf(config_, leader, call.regions());
  for (const std::string& pool : config_.lazy ? std::set<std::string>() : pools_) {
    const auto ask = [&](Gang gang, Seconds timeout) {
      synchronize();
      const Offload plan(parts, pool, amount);
      ClaimTerms terms{.gang = gang, .use = ClaimUse::kPromise, .priority = config_.priority};
      if (pool != "host") terms.departure = plan.DepartureWith(beside[pool]);
      if (plan.parking() > 0)
        returning[pool] = session_->GetDemand(pool, plan.leaving() + beside[pool]).returning;
      call.StepOut();
      try {
        return session_->Claim("host", plan.parking(), label, terms, timeout);
      } catch (const Failure& failure) {
        throw(deadline.left() > Seconds::zero() ? failure : AsIfAtOnce(failure))
            .Within("cannot suspend ", leader != nullptr ? "the turn of group " : "region ",
                    label.name, ", which has ", FormatBytes(plan.parking()),
                    " to keep on the host: ");
      }
    };
    const bool meets = leader != nullptr && leader->has_peers();
    const Seconds limit = meets ? std::max(deadline.left(), kBriefWait) : deadline.left();
    Meet(leader, deadline, [&](Agreement& agreement) {
      promises[pool] = AdmitTogether(agreement, Operation::kReleaseTurn, ask, limit);
    });
  }
  call.EndWait();

  // Nothing is dropped until every rank has copied all that it keeps.
  std::list<Offload> offloads;
  const auto copy = [&] {
    synchronize();
    for (const std::string& pool : pools_)
      offloads.emplace_back(parts, pool, amount).Begin(/*lazy=*/false, deadline.passed());
    if (extra_ && !config_.lazy) extra_->claim.Shrink(kWholePool, {.leaving = kWholePool});
    auto offload = offloads.begin();
    for (const std::string& pool : pools_)
      (offload++)->Copy(promises[pool], returning[pool], deadline);
  };
  bool all_came = true;
  try {
    for (Group* group : groups) {
      const bool was_running = !group->IsSuspended();
      group->Suspend(deadline.left());
      if (was_running) were_running.push_back(group);
    }
    Meet(leader, deadline, [&](Agreement& agreement) {
      const ScopeGuard note([&] { all_came = !agreement.rank_lost(); });
      agreement.Gather({.operation = Operation::kReleaseTurn}, copy, deadline.left());
    });
  } catch (const Failure& failure) {
    call.StepIn();
    for (const Region::Access* region : call.regions(/*suspended=*/true)) region->Lend();
    if (extra_) extra_->claim.Shrink(kWholePool);
    promises.clear();
    if (!were_running.empty() || !offloads.empty())
      TakeBack(call, were_resident, all_came ? were_running : std::vector<Group*>());
    throw NoteHalfway(failure, call.regions());
  }
  GiveUpExtra();
  for (Offload& offload : offloads) offload.Drop();
  for (const Offload::Part& part : parts) part.region->Lend();
}

void Turn::GiveUpExtra() {
  if (!extra_) return;
  const Bytes left = extra_->claim.size();
  if (config_.size == 0 && (ceiling_ || left < extra_taken_)) ceiling_ = BytesOfParts() + left;
  extra_.reset();
}

// After a failed release, if nobody has been given the room meanwhile. Otherwise it stays released.
void Turn::TakeBack(Call& call, const Regions& regions,
                    const std::vector<Group*>& groups) noexcept {
  const NoInterruptHandler even_after_ctrl_c;
  Regions suspended;
  std::ranges::copy_if(regions, std::back_inserter(suspended),
                       [](const Region::Access* region) { return region->state().suspended; });
  Regions discarded;  // Nothing of theirs has been dropped yet, so they need no zeros.
  for (const Region::Access* region : suspended) {
    if (!std::exchange(region->state().kept, true)) discarded.push_back(region);
  }
  try {
    if (groups.empty()) session_->AwaitDaemon(RunningTimeout::kSlice);
    Arrive(call, suspended, groups, Deadline({}), /*may_ask_again=*/false);
  } catch (const std::exception&) {  // The caller has its error.
    for (const Region::Access* region : discarded) region->state().kept = false;
    extra_.reset();
  }
}

bool Turn::IsWanted() const {
  return std::ranges::any_of(
      pools_, [&](const std::string& pool) { return session_->GetDemand(pool, 0).wanted; });
}

}  // namespace commpool::client
