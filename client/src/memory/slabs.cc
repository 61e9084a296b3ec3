#include "client/src/memory/slabs.h"

#include <algorithm>

#include "client/src/base/full_device.h"
#include "common/check.h"

namespace commpool::client {
namespace {

// A slab that only NCCL still holds. It stays mapped, so that it can yet be deregistered.
struct AbandonedSlab {
  Hold hold;
  std::unique_ptr<Mapping> mapping;
};

}  // namespace

// The application's cache cannot be emptied during a capture.
auto Slabs::Retrying(auto attempt) const {
  return RetryIfDeviceFull(attempt, [&] {
    return source_.retries_when_full && source_.streams != nullptr &&
           !source_.streams->AnyCapturing();
  });
}

void Slabs::Return(SlabId id) {
  COMMPOOL_CHECK(slabs_.contains(id) && !returned_.contains(id));
  returned_.insert(id);
}

Slab& Slabs::Lease(Bytes size, bool for_nccl, Seconds timeout) {
  COMMPOOL_CHECK(size % source_.pool.granularity == 0, size);
  if (frozen_) {
    throw Failure(
        Code::kUnsupported, "cannot lease ", FormatBytes(size),
        " more while the stream is capturing a CUDA graph. A graph keeps its memory until it is "
        "unpinned. Before each capture, run the step and mark it, or reserve room.");
  }
  std::vector<Hold> trade = UnmapReturned();
  if (top_up_) trade.push_back(std::move(top_up_));
  if (trade.size() > kMaxReturnsInCall) Release(trade);
  Slab slab(SlabId{last_id_ + 1}, size);
  if (source_.session) {
    Obtain(slab, for_nccl && source_.gpu != nullptr, trade, timeout);
    slab.data_ = slab.mapping_->data();
  } else {
    ++daemon_calls_;
  }
  reserved_bytes_ += size;
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
  return slabs_.emplace(SlabId{++last_id_}, std::move(slab)).first->second;
}

Bytes Slabs::Traded(const std::vector<SlabId>& trade) const {
  std::set<SlabId> all = returned_;
  all.insert(trade.begin(), trade.end());
  Bytes traded = 0;
  for (const SlabId id : all) traded += slabs_.at(id).size();
  return traded;
}

ScopeGuard Slabs::TopUp(Bytes size, const std::vector<SlabId>& trade) {
  const Bytes traded = Traded(trade);
  if (traded == 0 || traded >= size || top_up_ || !CanLease()) return {};
  return TopUp(ClaimTopUp(size, traded, {}));
}

Hold Slabs::ClaimTopUp(Bytes size, Bytes traded, Seconds timeout) {
  try {
    return ClaimRoom(Room::kForSlabs, size - traded, {.for_slab = size}, timeout);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kFailedPrecondition) throw;
    return {};
  }
}

ScopeGuard Slabs::Keep(Hold& place, Hold hold) {
  place = std::move(hold);
  return ScopeGuard([this, &place] {
    if (place) Release({&place, 1});
  });
}

bool Slabs::IsWithinLimit(Bytes size) {
  if (size > limit_ && source_.session && source_.session->reachable()) {
    ++daemon_calls_;
    limit_ = source_.session->OpenPool(source_.pool.name).limit;
  }
  return size <= limit_;
}

Hold Slabs::ClaimRoom(Room use, Bytes size, const ClaimTerms& terms, Seconds timeout) {
  if (size > 0 || terms.gang.size > 1) ++daemon_calls_;
  if (!source_.session) return {};
  GroupLabel label = source_.group;
  if (use == Room::kForCaller) label.id = 0;  // It is then a claim like any other.
  return source_.session->Claim(source_.pool.name, size, label, terms, timeout);
}

void Slabs::Sweep() {
  if (frozen_) return;
  std::vector<Hold> holds = UnmapReturned();
  Release(holds);
}

void Slabs::Finish(const Slab& slab) {
  if (source_.streams == nullptr) return;
  source_.streams->Finish({slab.data_, slab.size_}, source_.stream_limit);
}

void Slabs::AnnounceRegistration(Slab& slab, Mode mode, std::span<const std::string> names) {
  ++daemon_calls_;
  source_.session->AnnounceRegistration(slab.hold_, mode, names);
  slab.announced_ = true;
}

std::vector<Hold> Slabs::UnmapReturned() {
  for (const SlabId id : returned_) {
    try {
      Finish(at(id));
    } catch (const Failure& failure) {
      // After a driver error no work is left running, but none is known to have ended well.
      if (failure.code() != Code::kInternal) throw;
      at(id).MarkUnclean();
    }
  }
  std::vector<Hold> returns;
  for (const SlabId id : std::exchange(returned_, {})) {
    Slab& slab = at(id);
    if (slab.keepers_.empty()) {
      if (slab.discard_ && !slab.announced_) slab.MarkUnclean();
      returns.push_back(std::move(slab.hold_));
    } else {
      LeaveToNccl(slab);
    }
    reserved_bytes_ -= slab.size_;
    slabs_.erase(id);
  }
  return returns;
}

void Slabs::LeaveToNccl(Slab& slab) {
  ++daemon_calls_;
  slab.MarkUnclean();
  const auto left = std::make_shared<AbandonedSlab>(
      AbandonedSlab{std::move(slab.hold_), std::move(slab.mapping_)});
  for (const Slab::Keeper& keep : slab.keepers_) keep(left);
  if (left.use_count() > 1) source_.session->Abandon(left->hold);
}

void Slabs::Obtain(Slab& slab, bool for_nccl, std::span<Hold> trade, Seconds timeout) {
  const bool deposit = for_nccl && !reexports_.value_or(true);
  slab.origin_ = deposit ? Origin::kClient : Origin::kDaemon;
  // Even a refused request ends its trade and draws on the claim, so a second does neither.
  Session::SlabOrder order{slab.size_, slab.origin_, trade, &room_};
  Grant grant = Retrying([&] {
    ++daemon_calls_;
    return source_.session->Lease(source_.pool.name, source_.group,
                                  std::exchange(order, {slab.size_, slab.origin_}), timeout);
  });
  slab.hold_ = std::move(grant.hold);
  slab.exportable_ = for_nccl || reexports_.value_or(false);
  try {
    Map(slab, std::exchange(grant.fd, nullptr).get());
    if (!for_nccl || reexports_.has_value()) return;
    reexports_ = Retrying([&] { return source_.gpu->CanExport(slab.mapping_->data()); });
  } catch (...) {
    ++daemon_calls_;  // The caller drops the slab, which ends its hold.
    slab.MarkUnclean();
    throw;
  }
  if (*reexports_) return;
  slab.mapping_.reset();
  Obtain(slab, for_nccl, {&slab.hold_, 1}, timeout);
}

void Slabs::Map(Slab& slab, const PrivateFd* fd) {
  if (slab.origin_ == Origin::kDaemon) {
    if (fd == nullptr) throw NoFdToSpare();
    slab.mapping_ = std::make_unique<Mapping>(slab.size_, Backing::Source{source_.gpu, fd->get()});
    slab.mapping_->backing.Fill(0, slab.size_);
    return;
  }
  const CudaDevice::Scope scope(*source_.gpu);
  const GpuAllocation allocation =
      Retrying([&] { return GpuAllocation::Create(source_.gpu->gpu(), slab.size_); });
  slab.mapping_ = std::make_unique<Mapping>(
      slab.size_, Backing::Source{.gpu = source_.gpu, .allocation = &allocation});
  const PrivateFd exported([&] { return allocation.Export(); });
  ++daemon_calls_;
  source_.session->Deposit(slab.hold_, exported.get());
}

void Slabs::Release(std::span<Hold> holds) {
  if (holds.empty()) return;
  ++daemon_calls_;
  if (source_.session) source_.session->Release(holds);
}

}  // namespace commpool::client
