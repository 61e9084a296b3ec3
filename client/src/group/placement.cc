#include "client/src/group/placement.h"

#include <algorithm>

#include "client/src/collective/admission.h"

namespace commpool::client {

bool Placement::TryAcquire(Bytes size, Allocation& allocation) {
  if (check_ || sweep_due_ || slabs_.revocations() != revocations_handled_) return false;
  const Bytes span = RoundUp(size, kAlignment);
  Plan::NodeId node = Plan::kNone;
  if (following_) {
    node = plan_.Next(span);
    if (node == Plan::kNone || plan_.IsOutOfTurn(node)) return false;
    if (plan_.HasOffset(node)) {
      allocation = Issue(*plan_slab_, plan_.Offset(node), size, node);
      return true;
    }
  }
  const std::optional<Range> range =
      reserved_slabs_ > 0 ? reserved_.Take(span) : dynamic_.Take(span);
  if (range) allocation = Issue(slabs_.at(range->slab), range->offset, size, node);
  return range.has_value();
}

Allocation Placement::Acquire(Bytes size, Seconds timeout) {
  RefuseIfSuspended("acquire");
  HandleRevocations();
  const Bytes span = RoundUp(size, kAlignment);
  std::optional<Admission> admission;
  if (timeout > Seconds::zero() && agreement_.connected() && slabs_.all().empty() &&
      counts_.acquires == acquires_at_trim_) {
    admission.emplace(slabs_, agreement_, Room::kForSlabs, RoundUp(size, slabs_.pool().granularity),
                      timeout);
  }
  if (slabs_.frozen()) StayInPlanSlab(span);
  const Plan::NodeId node = following_ ? plan_.Next(span) : Plan::kNone;
  std::optional<Range> range = reserved_.Take(span);
  if (node != Plan::kNone && plan_.HasOffset(node)) {
    range = {plan_slab_->id, plan_.Offset(node), span};
  }
  const bool departs = following_ ? node == Plan::kNone : reserved_slabs_ > 0 && !range;
  // A request that can never be met must not take the step off its plan.
  if (departs && following_ && !IsBound(*plan_slab_) && !slabs_.frozen() &&
      slabs_.IsWithinLimit(span)) {
    LendPlanSlab();
  }

  const Proposal proposal{.operation = Operation::kAcquire,
                          .size = size,
                          .sequence = recorder_.sequence(),
                          .layout = Hash(layout_).Add(range ? range->offset : kMaxSize).value()};
  const auto find_room = [&] {
    if (!range) range = TakeDynamic(span, timeout);
  };
  try {
    if (check_ || departs || plan_.IsOutOfTurn(node)) {
      agreement_.RunCollective(proposal, find_room);
    } else {
      find_room();
    }
  } catch (...) {
    Slab* slab = range ? &slabs_.at(range->slab) : nullptr;
    if (slab != nullptr && slab->role == Role::kReserved) reserved_.Give(*range);
    if (slab != nullptr && slab->role == Role::kDynamic) {
      dynamic_.Give(*range);
      if (slab->live == 0) Retire(*slab);
      slabs_.Sweep();
    }
    throw;
  }
  if (departs) {
    following_ = false;
    ++counts_.departures;
  }
  return Issue(slabs_.at(range->slab), range->offset, size, node);
}

Allocation Placement::Issue(Slab& slab, Bytes offset, Bytes size, Plan::NodeId node) {
  if (node != Plan::kNone) plan_.Enter(node);
  ++slab.live;
  layout_.Add(size).Add(slab.role == Role::kDynamic ? kMaxSize : offset);
  ++counts_.acquires;
  counts_.planned_acquires += slab.role == Role::kPlan ? 1 : 0;
  ++counts_.live_buffers;
  counts_.live_bytes += size;
  counts_.peak_live_bytes = std::max(counts_.peak_live_bytes, counts_.live_bytes);
  return {&slab, offset, size, recorder_.Acquire(RoundUp(size, kAlignment)), node};
}

void Placement::Release(const Allocation& allocation) {
  Slab& slab = *allocation.slab;
  --slab.live;
  --counts_.live_buffers;
  counts_.live_bytes -= allocation.size;
  recorder_.Release(allocation.serial, RoundUp(allocation.size, kAlignment));
  switch (slab.role) {
    case Role::kPlan:
      return plan_.Leave(allocation.node);
    case Role::kReserved:
      return reserved_.Give(allocation.range());
    case Role::kDynamic:
      return dynamic_.Give(allocation.range());
    case Role::kRetired:
      sweep_due_ |= slab.spent() && !slab.registered;
  }
}

Range Placement::TakeDynamic(Bytes size, Seconds timeout) {
  if (const std::optional<Range> range = dynamic_.Take(size)) return *range;
  const Deadline deadline(timeout);
  slabs_.AwaitDaemon(timeout);
  // A rank that waited alone could hold up its own group's peers, and they another group's.
  timeout = agreement_.connected() ? Seconds::zero() : deadline.left();
  const DynamicArena::Growth best = dynamic_.Grow(size);
  const DynamicArena::Growth least = dynamic_.GrowLeast(size);
  try {
    Grow(best, best == least ? timeout : Seconds::zero());
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory || best == least) throw;
    Grow(dynamic_.GrowLeast(size), timeout);
  }
  return dynamic_.Take(size).value();
}

void Placement::Grow(const DynamicArena::Growth& growth, Seconds timeout) {
  const Deadline deadline(timeout);
  const auto top_up = slabs_.TopUp(growth.size, growth.trade, timeout);
  if (slabs_.CanLease()) Retire(growth.trade);
  Slab& slab = slabs_.Lease(growth.size, /*for_nccl=*/false, deadline.left());
  slab.role = Role::kDynamic;
  dynamic_.Add(slab.id, slab.size);
}

// Bound slabs wait for SyncRanks().
void Placement::HandleRevocations() {
  if (const unsigned revocations = slabs_.revocations(); revocations != revocations_handled_) {
    revocations_handled_ = revocations;
    for (Slab* slab : slabs_.Where([&](auto& s) { return !IsBound(s) && slabs_.IsRevoked(s); })) {
      Retire(*slab);
    }
    sweep_due_ = true;
  }
  if (std::exchange(sweep_due_, false)) slabs_.Sweep();
}

// Nobody else depends on this slab's layout, so a step off the plan need not sit beside it.
void Placement::LendPlanSlab() {
  following_ = false;
  plan_slab_->role = Role::kDynamic;
  dynamic_.Adopt(plan_slab_->id, plan_slab_->size, plan_.LeaveAll(plan_slab_->id));
}

void Placement::Retire(Slab& slab) {
  if (slab.role == Role::kDynamic) dynamic_.Remove(slab.id);
  if (slab.role == Role::kReserved) {
    reserved_.Remove(slab.id);
    --reserved_slabs_;
  }
  if (&slab == plan_slab_) {
    plan_slab_ = nullptr;
    following_ = false;
  }
  slab.role = Role::kRetired;
}

void Placement::Retire(const std::vector<SlabId>& slabs) {
  for (const SlabId id : slabs) Retire(slabs_.at(id));
}

bool Placement::IsBound(const Slab& slab) const {
  return slab.registered || (slab.laid_out() && agreement_.binding());
}

commpool_stats Placement::Stats() const {
  commpool_stats stats = counts_;
  stats.live_buffers += counts_.pinned_buffers;
  stats.reserved_bytes = slabs_.reserved_bytes();
  stats.peak_reserved_bytes = slabs_.peak_reserved_bytes();
  stats.planned_bytes = plan_.extent();
  stats.slabs = slabs_.all().size();
  for (const auto& [id, slab] : slabs_.all()) {
    const bool took = std::ranges::any_of(
        slab.registrations, [](const auto& entry) { return entry->mode() != Mode::kNone; });
    stats.registered_bytes += took ? slab.size : 0;
    stats.deposited_slabs += slab.origin == Origin::kClient ? 1 : 0;
  }
  stats.local_ranks = agreement_.local_ranks();
  stats.communicators = registrar_.communicators();
  stats.daemon_calls = slabs_.daemon_calls();
  stats.registrations = registrar_.registrations();
  stats.exchanges = agreement_.exchanges();
  stats.suspended_bytes = SuspendedBytes();
  return stats;
}

}  // namespace commpool::client
