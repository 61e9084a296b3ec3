#include "daemon/ledger/pool.h"

#include <utility>

namespace commpool::daemon {
namespace {

// Bounds the retries on a device where others keep freeing slabs that never make enough room.
constexpr int kMaxAttempts = 3;

// A slab takes the number of the request that it is made for.
SlabId NewSlabFor(const Lease& request) { return SlabId{Number(request.id)}; }

}  // namespace

Pool::Pool(PoolId id, PoolSpec spec, Effects& effects)
    : id_(id), spec_(std::move(spec)), effects_(&effects) {}

PoolUsage Pool::usage() const {
  return {leased_, draining_, warm_.bytes() + freeing_bytes_, leases_, waiting_.size()};
}

std::string Pool::DescribeHeld() const {
  const Bytes held = leased_ + promised_;
  std::string text = Cat(FormatBytes(held), " of ", FormatBytes(spec_.limit), " are held");
  if (held > 0) text += Cat(", most by ", holdings_.Describe());
  return text;
}

void Pool::Admit(const Lease& request) {
  holdings_.Add(request);
  if (request.holder && request.origin == Origin::kDaemon) {
    if (const std::optional<SlabId> slab = warm_.Take(request.tenant, request.size)) {
      leased_ += request.size;
      Finish(request, *slab);
      return;
    }
  }
  promised_ += request.size;
  admitted_.emplace(request.id, &request);
}

void Pool::Enqueue(const Lease& request) { waiting_.emplace(request.id, &request); }

void Pool::Withdraw(const Lease& request) {
  if (waiting_.erase(request.id) != 0) return;
  if (admitted_.erase(request.id) != 0) {
    promised_ -= request.size;
    holdings_.Remove(request);
    return;
  }
  Uncharge(request);
  const SlabId slab = NewSlabFor(request);
  if (held_back_.erase(slab) != 0) {
    creating_.erase(slab);
    return;
  }
  creating_.at(slab).request = nullptr;
  freeing_.emplace(slab, request.size);
  freeing_bytes_ += request.size;
}

void Pool::Drain(Lease& lease) {
  holdings_.Remove(lease);
  lease.state = LeaseState::kDraining;
  holdings_.Add(lease);
  draining_ += lease.size;
}

void Pool::Return(const Lease& lease, std::optional<Time> warm_until) {
  Uncharge(lease);
  --leases_;
  if (lease.state == LeaseState::kDraining) draining_ -= lease.size;
  if (warm_until) {
    warm_.Keep(lease.tenant, {lease.slab, lease.size}, *warm_until);
  } else {
    Free({lease.slab, lease.size});
  }
}

void Pool::SlabCreated(SlabId slab) {
  if (const Lease* request = creating_.extract(slab).mapped().request) {
    Finish(*request, slab);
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
  Uncharge(*creation.request);
  return creation.request->id;
}

void Pool::SlabFreed(SlabId slab) {
  freeing_bytes_ -= freeing_.extract(slab).mapped();
  ++frees_;
  for (auto entry = held_back_.begin(); entry != held_back_.end();) {
    entry->second.erase(slab);
    if (entry->second.empty()) {
      Attempt(entry->first);
      entry = held_back_.erase(entry);
    } else {
      ++entry;
    }
  }
}

void Pool::FreeStaleSlabs(Time now) {
  while (const std::optional<WarmSlabs::Slab> slab = warm_.TakeStale(now)) Free(*slab);
}

std::vector<Pool::Ready> Pool::Settle() {
  while (!waiting_.empty() && HasRoom(waiting_.begin()->second->size)) {
    Admit(*waiting_.extract(waiting_.begin()).mapped());
  }
  while (leased_ + promised_ + warm_.bytes() > spec_.limit || warm_.count() > kMaxWarmSlabs) {
    Free(*warm_.TakeOldest());
  }
  while (!admitted_.empty() &&
         leased_ + usage().idle + admitted_.begin()->second->size <= spec_.limit) {
    Start(*admitted_.extract(admitted_.begin()).mapped());
  }
  return std::exchange(ready_, {});
}

void Pool::Start(const Lease& request) {
  promised_ -= request.size;
  leased_ += request.size;
  const SlabId slab = NewSlabFor(request);
  creating_.emplace(slab, Creation{&request});
  if (request.origin == Origin::kDaemon) {
    Attempt(slab);
  } else {
    // If the device is full, only the client will hear so: too late for idle slabs to give way.
    AttemptWhenIdleSlabsAreGone(slab);
  }
}

void Pool::Attempt(SlabId slab) {
  Creation& creation = creating_.at(slab);
  if (creation.request->origin == Origin::kClient) {
    SlabCreated(slab);
    return;
  }
  ++creation.attempts;
  creation.frees_before = frees_;
  effects_->emplace_back(CreateSlab{id_, slab, creation.request->size});
}

void Pool::AttemptWhenIdleSlabsAreGone(SlabId slab) {
  FreeStaleSlabs(Time::max());
  if (freeing_.empty()) {
    Attempt(slab);
    return;
  }
  // Only these: in a busy pool there might never be a moment when nothing is being freed.
  for (const auto& [awaited, size] : freeing_) held_back_[slab].insert(awaited);
}

void Pool::Finish(const Lease& request, SlabId slab) {
  ++leases_;
  ready_.push_back({request.id, slab});
}

void Pool::Free(WarmSlabs::Slab slab) {
  freeing_.emplace(slab.id, slab.size);
  freeing_bytes_ += slab.size;
  effects_->emplace_back(FreeSlab{id_, slab.id});
}

void Pool::Uncharge(const Lease& lease) {
  leased_ -= lease.size;
  holdings_.Remove(lease);
}

}  // namespace commpool::daemon
