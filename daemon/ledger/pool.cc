#include "daemon/ledger/pool.h"

#include <algorithm>
#include <utility>

#include "common/check.h"

namespace commpool::daemon {
namespace {

// Bounds the retries on a device where others keep freeing slabs that never make enough room.
constexpr int kMaxAttempts = 3;

// A slab takes the number of the request that it is made for.
SlabId NewSlabFor(const RoomRequest& request) { return SlabId{Number(request.lease.id)}; }

}  // namespace

Pool::Pool(PoolId id, PoolSpec spec, Effects& effects)
    : id_(id), spec_(std::move(spec)), effects_(&effects) {}

PoolUsage Pool::usage() const {
  return {leased_, draining_, claimed_, warm_.bytes() + freeing_bytes_, leases_, parked_};
}

void Pool::SetCard(Card card) {
  if (card.outside() > 0 || card_.outside() > 0 || card.headroom() != card_.headroom()) ++changes_;
  card_ = std::move(card);
}

Bytes Pool::LimitFor(std::span<const int> pids) const {
  const Bytes outside = card_.InTheWayOf(pids);
  if (outside == 0) return spec_.limit;
  const Bytes left = Left(card_.capacity(), outside);
  return std::min(spec_.limit, left / spec_.granularity * spec_.granularity);
}

Bytes Pool::LimitFor(const Lease& lease) const {
  return lease.holder ? LimitFor({&lease.holder->pid, 1}) : LimitFor(std::span<const int>());
}

std::string Pool::DescribeHeld() const {
  std::string text = Cat(FormatBytes(held()), " of ", FormatBytes(spec_.limit), " are held");
  if (held() > 0) text += Cat(", most by ", totals_.Describe(""));
  return text;
}

Pool::Moving Pool::MovingOf(const std::string& tenant) const {
  const auto found = moving_.find(tenant);
  return found == moving_.end() ? Moving{} : found->second;
}

void Pool::Admit(const RoomRequest& request) {
  const Lease& lease = request.lease;
  if (const auto slab = lease.is_promise() ? NewSlabFor(request) : TakeWarm(request)) {
    Charge(lease);
    return Finish(lease, *slab);
  }
  CountAdmitted(request, 1);
  admitted_.emplace(lease.id, &request);
}

std::optional<SlabId> Pool::TakeWarm(const RoomRequest& request) {
  const Lease& lease = request.lease;
  const bool may = lease.holder && lease.origin == Origin::kDaemon && IsWithinQuota(request);
  return may ? warm_.Take(lease) : std::nullopt;
}

void Pool::Withdraw(const RoomRequest& request) {
  if (admitted_.erase(request.lease.id) != 0) return CountAdmitted(request, -1);
  Uncharge(request.lease);
  const SlabId slab = NewSlabFor(request);
  if (held_back_.erase(slab) != 0) {
    creating_.erase(slab);
    return;
  }
  creating_.at(slab).request = nullptr;
  NoteFreeing(slab, request.lease.size);
}

void Pool::Restore(const Lease& lease) {
  Charge(lease);
  Count(lease, 1);
}

void Pool::Change(Lease& claim, const std::function<void()>& change) {
  COMMPOOL_CHECK(claim.is_room());
  const Bytes before = claim.leaving > 0 ? claim.size : 0;
  const bool was_in_use = claim.in_use();
  Uncharge(claim);
  Count(claim, -1);
  change();
  if (claim.in_use() != was_in_use) claim.since = now_;
  Charge(claim);
  Count(claim, 1);
  if (claim.size < before) last_left_ = now_;
}

void Pool::Drain(Lease& lease) {
  totals_.Remove(lease);
  lease.state = LeaseState::kDraining;
  totals_.Add(lease);
  draining_ += lease.size;
}

void Pool::Return(const Lease& lease, std::optional<Time> warm_until) {
  Uncharge(lease);
  Count(lease, -1);
  if (lease.leaving > 0) last_left_ = now_;
  if (lease.state == LeaseState::kDraining) draining_ -= lease.size;
  if (lease.is_room()) return;
  if (warm_until && (!StaysMapped(lease) || mappings_.Has(lease.slab))) {
    warm_.Keep(lease, lease.kind == Kind::kParked ? Time::max() : *warm_until);
  } else {
    Free({lease.slab, lease.size});
  }
}

void Pool::SlabCreated(SlabId slab) {
  if (const RoomRequest* request = creating_.extract(slab).mapped().request) {
    Finish(request->lease, slab);
  } else {
    effects_->emplace_back(FreeSlab{id_, slab});
  }
}

std::optional<LeaseId> Pool::SlabFailed(SlabId slab, bool out_of_memory) {
  const Creation creation = creating_.at(slab);
  if (creation.request == nullptr) {
    creating_.erase(slab);
    SlabFreed(slab);
    return std::nullopt;
  }
  // Others use the device too, so it can be full while the pool is under its limit.
  const bool idle_slabs_were_in_the_way = usage().idle > 0 || frees_ != creation.frees_before;
  if (out_of_memory && idle_slabs_were_in_the_way && creation.attempts < kMaxAttempts) {
    AttemptWhenIdleSlabsAreGone(slab);
    return std::nullopt;
  }
  creating_.erase(slab);
  Uncharge(creation.request->lease);
  return creation.request->lease.id;
}

void Pool::SlabFreed(SlabId slab) {
  const Freeing freed = freeing_.extract(slab).mapped();
  freeing_bytes_ -= freed.size;
  if (freed.slow) slow_bytes_ -= freed.size;
  ++frees_;
  StopWaitingFor(slab);
}

void Pool::NoteWriter(const Lease& lease, Holder writer) {
  if (StaysMapped(lease)) mappings_.Add(lease.slab, lease, writer);
}

void Pool::FreeWarmSlabsFor(const Lease& lease) {
  while (const std::optional<SlabId> slab = warm_.Take(lease)) Free({*slab, lease.size});
}

void Pool::SlabUnmapped(SlabId slab, SessionId session) {
  if (!mappings_.Remove(slab, session, now_)) return;
  if (freeing_.contains(slab)) {
    ++changes_;
    effects_->emplace_back(FreeSlab{id_, slab});
  } else if (const std::optional<WarmSlabs::Slab> idle = warm_.Take(slab)) {
    Free(*idle);
  }
}

void Pool::StopWaitingFor(SlabId freeing) {
  for (auto entry = held_back_.begin(); entry != held_back_.end();) {
    entry->second.erase(freeing);
    if (entry->second.empty()) {
      Attempt(entry->first);
      entry = held_back_.erase(entry);
    } else {
      ++entry;
    }
  }
}

void Pool::Advance(Time now) {
  now_ = now;
  FreeStaleSlabs(now);
  if (admitted_.empty() && held_back_.empty()) return;
  for (auto& [slab, freeing] : freeing_) {
    if (freeing.slow || now - freeing.since < kSlowFree) continue;
    freeing.slow = true;
    slow_bytes_ += freeing.size;
    StopWaitingFor(slab);
  }
}

void Pool::FreeStaleSlabs(Time now) {
  while (const std::optional<WarmSlabs::Slab> slab = warm_.TakeStale(now)) Free(*slab);
}

std::vector<Pool::Ready> Pool::Schedule() {
  // On a GPU a warm slab is in the way of any process's own cudaMalloc, which the daemon never
  // hears of. So it goes to a request that is already there, or is freed.
  const std::size_t most = spec_.is_gpu ? 0 : kMaxWarmSlabs + mappings_.count();
  std::erase_if(admitted_, [this](const auto& entry) {
    const RoomRequest& request = *entry.second;
    const std::optional<SlabId> slab = request.drawn ? TakeWarm(request) : std::nullopt;
    if (!slab) return false;
    CountAdmitted(request, -1);
    Charge(request.lease);
    Finish(request.lease, *slab);
    return true;
  });
  // A promise that has not been drawn on may yet be kept with the warm slabs.
  const Bytes needed = leased_ + admitted_bytes_ + drawn_;
  while (warm_.count() > most ||
         (warm_.count() > 0 && needed + slow_bytes_ + warm_.bytes() > spec_.limit)) {
    Free(*warm_.TakeOldest());
  }
  for (auto entry = admitted_.begin(); entry != admitted_.end();) {
    const RoomRequest& request = *entry->second;
    if (request.idle_until <= now_ && FitsBeside(usage().idle, request)) {
      entry = admitted_.erase(entry);
      Start(request);
    } else {
      ++entry;
    }
  }
  return std::exchange(ready_, {});
}

bool Pool::IsWithinQuota(const RoomRequest& request) const {
  const Lease& lease = request.lease;
  if (!request.drawn || !lease.quota) return true;
  return totals_.Of(lease.tenant) - MovingOf(lease.tenant).promised + lease.size <= *lease.quota;
}

bool Pool::FitsBeside(Bytes idle, const RoomRequest& request) const {
  if (request.drawn) {
    const Bytes before_it = leased_ + admitted_bytes_ + idle + (request.lease.owes ? 0 : owed_);
    // The card sets the pace only while there is something to wait for.
    const Bytes limit = leaving_ > 0 ? LimitFor(request.lease) : spec_.limit;
    return before_it + request.lease.size <= limit && IsWithinQuota(request);
  }
  // Each of the others has its room, so one that goes first takes nothing from another. A limit
  // that has been lowered since does not take that room back.
  return leased_ + idle + request.lease.size <= std::max(spec_.limit, leased_ + admitted_bytes_);
}

std::optional<Failure> Pool::DescribeStall(const RoomRequest& request) const {
  if (!admitted_.contains(request.lease.id)) return std::nullopt;
  if (!FitsBeside(0, request)) {
    return Failure(Code::kTimeout,
                   "the room that was promised to it has not been given up: ", FormatBytes(leased_),
                   " of ", FormatBytes(spec_.limit), " are still leased, and the most is held by ",
                   totals_.Describe(""), ".");
  }
  const Mappings::Stalled stalled = mappings_.FindStalled(now_, "");
  if (FitsBeside(stalled.bytes, request)) return std::nullopt;
  return Failure(Code::kTimeout, "pid ", stalled.pid, " has not unmapped its idle slabs, ",
                 FormatBytes(stalled.bytes), " in all.")
      .WithAdvice("See whether it is stopped.");
}

const RoomRequest* Pool::FindOverdue() const {
  for (const auto& [id, request] : admitted_) {
    if (request->until <= now_ && DescribeStall(*request)) return request;
  }
  return nullptr;
}

void Pool::Start(const RoomRequest& request) {
  CountAdmitted(request, -1);
  Charge(request.lease);
  const SlabId slab = NewSlabFor(request);
  creating_.emplace(slab, Creation{&request});
  // If a GPU is full, only the client will hear so: too late for idle slabs to give way. A group's
  // claim only holds the place of the slabs that it asks for next.
  const Lease& lease = request.lease;
  const bool client_allocates = lease.origin == Origin::kClient || lease.kind == Kind::kRegion ||
                                (lease.kind == Kind::kClaim && lease.group.id == 0);
  if (client_allocates && spec_.is_gpu) {
    AttemptWhenIdleSlabsAreGone(slab);
  } else {
    Attempt(slab);
  }
}

void Pool::Attempt(SlabId slab) {
  Creation& creation = creating_.at(slab);
  if (creation.request->lease.origin != Origin::kDaemon) {
    SlabCreated(slab);
    return;
  }
  ++creation.attempts;
  creation.frees_before = frees_;
  effects_->emplace_back(CreateSlab{id_, slab, creation.request->lease.size});
}

void Pool::AttemptWhenIdleSlabsAreGone(SlabId slab) {
  FreeWarmSlabs();
  // Only these: in a busy pool there might never be a moment when nothing is being freed.
  for (const auto& [awaited, freeing] : freeing_) {
    if (!freeing.slow) held_back_[slab].insert(awaited);
  }
  if (!held_back_.contains(slab)) Attempt(slab);
}

void Pool::Finish(const Lease& lease, SlabId slab) {
  Count(lease, 1);
  if (StaysMapped(lease)) mappings_.Add(slab, lease, lease.holder.value());
  ready_.push_back({lease.id, slab});
}

void Pool::Free(WarmSlabs::Slab slab) {
  NoteFreeing(slab.id, slab.size);
  if (mappings_.Has(slab.id)) return mappings_.MarkUnwanted(slab.id, now_);
  effects_->emplace_back(FreeSlab{id_, slab.id});
}

void Pool::NoteFreeing(SlabId slab, Bytes size) {
  freeing_.emplace(slab, Freeing{size, now_});
  freeing_bytes_ += size;
}

void Pool::Charge(const Lease& lease) {
  lease.is_promise() ? CountPromised(lease, 1) : void(leased_ += lease.size);
  totals_.Add(lease);
  sole_ += lease.sole ? 1 : 0;
  ++changes_;
}

void Pool::Uncharge(const Lease& lease) {
  COMMPOOL_CHECK(lease.size <= (lease.is_promise() ? promised_ : leased_), "lease ",
                 Number(lease.id), " was never charged");
  lease.is_promise() ? CountPromised(lease, -1) : void(leased_ -= lease.size);
  totals_.Remove(lease);
  sole_ -= lease.sole ? 1 : 0;
  ++changes_;
}

void Pool::CountAdmitted(const RoomRequest& request, int sign) {
  const Lease& lease = request.lease;
  (request.drawn ? drawn_ : admitted_bytes_) += sign * lease.size;
  if (request.drawn) CountPromised(lease, sign);
  sign > 0 ? totals_.Add(lease) : totals_.Remove(lease);
  ++changes_;
}

void Pool::CountPromised(const Lease& lease, int sign) {
  promised_ += sign * lease.size;
  if (lease.owes) owed_ += sign * lease.size;
  CountMoving(lease.tenant, &Moving::promised, sign * lease.size);
}

void Pool::CountMoving(const std::string& tenant, Bytes Moving::* which, Bytes change) {
  if (change == 0) return;
  Moving& moving = moving_[tenant];
  moving.*which += change;
  if (moving.promised == 0 && moving.leaving == 0) moving_.erase(tenant);
}

// Adds a lease that is ready to the totals by kind, or with -1 takes it off them.
void Pool::Count(const Lease& lease, int sign) {
  leases_ += sign;
  if (lease.kind == Kind::kClaim) claimed_ += sign * lease.size;
  if (lease.kind == Kind::kParked) parked_ += sign * lease.size;
  leaving_ += sign * lease.leaving;
  CountMoving(lease.tenant, &Moving::leaving, sign * lease.leaving);
  if (lease.lazy) sign > 0 ? void(lazy_[lease.id] = &lease) : void(lazy_.erase(lease.id));
  if (lease.is_promise())
    sign > 0 ? void(promises_.insert(lease.id)) : void(promises_.erase(lease.id));
}

}  // namespace commpool::daemon
