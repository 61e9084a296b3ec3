#include "client/src/memory/slabs.h"

#include <algorithm>

#include "client/src/base/full_device.h"
#include "client/src/base/hash.h"

namespace commpool::client {
namespace {

// A slab that only NCCL still holds. It stays mapped, so that it can yet be deregistered.
struct AbandonedSlab {
  std::shared_ptr<Session> session;
  LeaseId lease;
  std::unique_ptr<Mapping> mapping;

  AbandonedSlab(std::shared_ptr<Session> session, Slab& slab)
      : session(std::move(session)), lease(slab.lease), mapping(std::move(slab.mapping)) {}
  ~AbandonedSlab() {
    mapping.reset();
    session->Release({{{lease, /*unclean=*/true}}});
  }
};

}  // namespace

// The application's cache cannot be emptied during a capture.
auto Slabs::Retrying(auto attempt) const {
  return RetryIfDeviceFull(attempt, [&] {
    return source_.retries_when_full && source_.streams != nullptr &&
           !source_.streams->AnyCapturing();
  });
}

Slab& Slabs::Lease(Bytes size, bool for_nccl, Seconds timeout) {
  if (frozen_) {
    throw Failure(
        Code::kUnsupported, "cannot lease ", FormatBytes(size),
        " more while the stream is capturing a CUDA graph. A graph keeps its memory until it is "
        "unpinned. Before each capture, run the step and mark it, or reserve room.");
  }
  std::vector<SlabReturn> trade = UnmapSpent();
  if (top_up_) trade.push_back({*std::exchange(top_up_, std::nullopt), /*unclean=*/false});
  if (trade.size() > kMaxReturnsInCall) Return(std::exchange(trade, {}));
  Slab slab{.id = SlabId{last_id_ + 1}, .size = size};
  if (source_.session) {
    Obtain(slab, for_nccl && source_.gpu != nullptr, trade, timeout);
    slab.data = slab.mapping->data();
  } else {
    ++daemon_calls_;
  }
  reserved_bytes_ += size;
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
  return slabs_.emplace(SlabId{++last_id_}, std::move(slab)).first->second;
}

std::shared_ptr<void> Slabs::TopUp(Bytes size, std::span<const SlabId> trade, Seconds timeout) {
  Bytes traded = 0;
  for (const Slab* slab : Where([](const Slab& s) { return s.spent(); })) traded += slab->size;
  for (const SlabId id : trade) traded += at(id).size;
  if (traded == 0 || traded >= size || room_ || !CanLease()) return nullptr;
  ++daemon_calls_;
  if (!source_.session) return nullptr;
  if (traded < reserved_bytes_) timeout = Seconds::zero();
  try {
    const auto wait = NoteWait(timeout);
    top_up_ = source_.session->Claim(source_.pool.name, size - traded, source_.group,
                                     {.for_slab = size}, timeout);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kFailedPrecondition) throw;
  }
  return {nullptr, [this](void*) {
            if (top_up_) Return({{{*std::exchange(top_up_, std::nullopt), /*unclean=*/false}}});
          }};
}

bool Slabs::IsWithinLimit(Bytes size) {
  if (size > limit_ && source_.session && source_.session->reachable()) {
    ++daemon_calls_;
    limit_ = source_.session->OpenPool(source_.pool.name).limit;
  }
  return size <= limit_;
}

void Slabs::ClaimRoom(Room use, Bytes size, Gang gang, Seconds timeout) {
  if (size == 0 && gang.size == 1) return;
  ++daemon_calls_;
  if (!source_.session) return;
  GroupLabel label = source_.group;
  if (use == Room::kForCaller) {
    // Without the group's id it is a claim like any other, so the ticket alone names the gang.
    gang.ticket = Hash().Add(std::exchange(label.id, 0)).Add(gang.ticket).value();
  }
  room_ = source_.session->Claim(source_.pool.name, size, label, {gang}, timeout);
}

void Slabs::ReleaseRoom() noexcept {
  if (room_) Return({{{*std::exchange(room_, std::nullopt), /*unclean=*/false}}});
}

void Slabs::Sweep() {
  if (!frozen_) Return(UnmapSpent());
}

void Slabs::Finish(Slab& slab) {
  if (source_.streams == nullptr) return;
  source_.streams->Finish({slab.data, slab.size}, source_.stream_limit);
}

void Slabs::AnnounceRegistration(Slab& slab, Mode mode, std::span<const std::string> names) {
  ++daemon_calls_;
  source_.session->AnnounceRegistration(slab.lease, mode, names);
  slab.announced = true;
}

bool Slabs::IsRevoked(const Slab& slab) const {
  return source_.session && source_.session->IsRevoked(slab.lease);
}

std::vector<SlabReturn> Slabs::UnmapSpent() {
  const auto spent = Where([](const Slab& slab) { return slab.spent() && !slab.registered; });
  for (Slab* slab : spent) {
    try {
      Finish(*slab);
    } catch (const Failure& failure) {
      // After a driver error no work is left running, but none is known to have ended well.
      if (failure.code() != Code::kInternal) throw;
      slab->unclean = true;
    }
  }
  std::vector<SlabReturn> returns;
  for (Slab* slab : spent) {
    if (slab->abandoned.empty()) {
      returns.push_back({slab->lease, slab->unclean || (slab->discard && !slab->announced)});
    } else {
      LeaveToNccl(*slab);
    }
    reserved_bytes_ -= slab->size;
    slabs_.erase(SlabId{slab->id});
  }
  return returns;
}

void Slabs::LeaveToNccl(Slab& slab) {
  ++daemon_calls_;
  const auto left = std::make_shared<AbandonedSlab>(source_.session, slab);
  for (const auto& registration : slab.abandoned) registration->Keep(left);
  if (left.use_count() > 1) source_.session->Abandon(slab.lease);
}

void Slabs::Obtain(Slab& slab, bool for_nccl, std::span<const SlabReturn> trade, Seconds timeout) {
  const bool deposit = for_nccl && !reexports_.value_or(true);
  slab.origin = deposit ? Origin::kClient : Origin::kDaemon;
  // Even a refused request ends its trade and draws on the claim, so a second does neither.
  Session::SlabOrder order{slab.size, slab.origin, trade, room_};
  Grant grant = Retrying([&] {
    ++daemon_calls_;
    const auto wait = NoteWait(timeout);
    return source_.session->Lease(source_.pool.name, source_.group,
                                  std::exchange(order, {slab.size, slab.origin}), timeout);
  });
  slab.lease = grant.lease;
  slab.exportable = for_nccl || reexports_.value_or(false);
  try {
    Map(slab, std::exchange(grant.fd, nullptr).get());
    if (!for_nccl || reexports_.has_value()) return;
    reexports_ = Retrying([&] { return source_.gpu->CanExport(*slab.mapping); });
  } catch (...) {
    slab.mapping.reset();
    Return({{{slab.lease, true}}});
    throw;
  }
  if (*reexports_) return;
  slab.mapping.reset();
  Obtain(slab, for_nccl, {{{slab.lease, false}}}, timeout);
}

void Slabs::Map(Slab& slab, const PrivateFd* fd) {
  if (slab.origin == Origin::kDaemon && fd == nullptr) throw NoFdToSpare();
  if (source_.gpu == nullptr) {
    slab.mapping = MapHostSlab(fd->get(), slab.size, Access::kWrite);
    slab.mapping->Fill(0, slab.size);
    return;
  }
  const CudaDevice::Scope scope(*source_.gpu);
  if (slab.origin == Origin::kDaemon) {
    slab.mapping = source_.gpu->Map(GpuAllocation::Import(fd->get()), slab.size);
    return;
  }
  const GpuAllocation allocation =
      Retrying([&] { return GpuAllocation::Create(source_.gpu->gpu(), slab.size); });
  slab.mapping = source_.gpu->Map(allocation, slab.size);
  const PrivateFd exported([&] { return allocation.Export(); });
  ++daemon_calls_;
  source_.session->Deposit(slab.lease, exported.get());
}

void Slabs::Return(std::span<const SlabReturn> slabs) {
  if (slabs.empty()) return;
  ++daemon_calls_;
  if (source_.session) source_.session->Release(slabs);
}

}  // namespace commpool::client
