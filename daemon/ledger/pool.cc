#include "daemon/ledger/pool.h"

#include <algorithm>
#include <utility>

#include "common/check.h"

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
  return {leased_, draining_, claimed_, warm_.bytes() + freeing_bytes_, leases_};
}

std::string Pool::DescribeHeld() const {
  std::string text = Cat(FormatBytes(held()), " of ", FormatBytes(spec_.limit), " are held");
  if (held() > 0) text += Cat(", most by ", holdings_.Describe(""));
  return text;
}

void Pool::Admit(const Lease& request) {
  holdings_.Add(request);
  ++changes_;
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

void Pool::Withdraw(const Lease& request) {
  if (admitted_.erase(request.id) != 0) {
    promised_ -= request.size;
    holdings_.Remove(request);
    ++changes_;
    return;
  }
  Uncharge(request);
  const SlabId slab = NewSlabFor(request);
  if (held_back_.erase(slab) != 0) {
    creating_.erase(slab);
    return;
  }
  creating_.at(slab).request = nullptr;
  NoteFreeing(slab, request.size);
}

void Pool::Restore(const Lease& lease) {
  holdings_.Add(lease);
  leased_ += lease.size;
  if (lease.kind == Kind::kClaim) claimed_ += lease.size;
  ++leases_;
}

void Pool::Shrink(Lease& claim, Bytes size) {
  COMMPOOL_CHECK(claim.kind == Kind::kClaim && size <= claim.size);
  Uncharge(claim);
  claim.size -= size;
  claimed_ -= size;
  leased_ += claim.size;
  holdings_.Add(claim);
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
  if (lease.kind == Kind::kClaim) {
    claimed_ -= lease.size;
  } else if (warm_until) {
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
  const Freeing freed = freeing_.extract(slab).mapped();
  freeing_bytes_ -= freed.size;
  if (freed.slow) slow_bytes_ -= freed.size;
  ++frees_;
  StopWaitingFor(slab);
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
  while (warm_.count() > kMaxWarmSlabs ||
         (warm_.count() > 0 && leased_ + promised_ + slow_bytes_ + warm_.bytes() > spec_.limit)) {
    Free(*warm_.TakeOldest());
  }
  // Each has been promised its room, so one that goes first takes nothing from another. A limit
  // that has been lowered since does not take the promise back.
  const Bytes limit = std::max(spec_.limit, leased_ + promised_);
  for (auto entry = admitted_.begin(); entry != admitted_.end();) {
    const Lease& request = *entry->second;
    if (leased_ + usage().idle + request.size <= limit) {
      entry = admitted_.erase(entry);
      Start(request);
    } else {
      ++entry;
    }
  }
  return std::exchange(ready_, {});
}

void Pool::Start(const Lease& request) {
  promised_ -= request.size;
  leased_ += request.size;
  const SlabId slab = NewSlabFor(request);
  creating_.emplace(slab, Creation{&request});
  // If a GPU is full, only the client will hear so: too late for idle slabs to give way. A group's
  // claim only holds the place of the slabs that it asks for next.
  const bool client_allocates =
      request.origin == Origin::kClient || (request.kind == Kind::kClaim && request.group.id == 0);
  if (client_allocates && spec_.is_gpu) {
    AttemptWhenIdleSlabsAreGone(slab);
  } else {
    Attempt(slab);
  }
}

void Pool::Attempt(SlabId slab) {
  Creation& creation = creating_.at(slab);
  if (creation.request->origin != Origin::kDaemon) {
    SlabCreated(slab);
    return;
  }
  ++creation.attempts;
  creation.frees_before = frees_;
  effects_->emplace_back(CreateSlab{id_, slab, creation.request->size});
}

void Pool::AttemptWhenIdleSlabsAreGone(SlabId slab) {
  FreeWarmSlabs();
  // Only these: in a busy pool there might never be a moment when nothing is being freed.
  for (const auto& [awaited, freeing] : freeing_) {
    if (!freeing.slow) held_back_[slab].insert(awaited);
  }
  if (!held_back_.contains(slab)) Attempt(slab);
}

void Pool::Finish(const Lease& request, SlabId slab) {
  ++leases_;
  if (request.kind == Kind::kClaim) claimed_ += request.size;
  ready_.push_back({request.id, slab});
}

void Pool::Free(WarmSlabs::Slab slab) {
  NoteFreeing(slab.id, slab.size);
  effects_->emplace_back(FreeSlab{id_, slab.id});
}

void Pool::NoteFreeing(SlabId slab, Bytes size) {
  freeing_.emplace(slab, Freeing{size, now_});
  freeing_bytes_ += size;
}

void Pool::Uncharge(const Lease& lease) {
  COMMPOOL_CHECK(lease.size <= leased_, "lease ", Number(lease.id), " was never charged");
  leased_ -= lease.size;
  holdings_.Remove(lease);
  ++changes_;
}

}  // namespace commpool::daemon
