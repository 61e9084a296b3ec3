#include "client/src/plan/buffer_allocator.h"

#include <algorithm>
#include <utility>

#include "common/check.h"

namespace commpool::client {

bool BufferAllocator::TryAcquire(Bytes size, Allocation& allocation) {
  const Bytes span = RoundUp(size, kAlignment);
  Plan::NodeId node = Plan::kNone;
  if (following_) {
    node = plan_.Next(span);
    if (node == Plan::kNone || plan_.SkipsASlot(node)) return false;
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

Allocation BufferAllocator::Issue(SlabUse& slab, Bytes offset, Bytes size, Plan::NodeId node) {
  COMMPOOL_DCHECK(slab.role != Role::kRetired && offset + size <= slab.size);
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

void BufferAllocator::Release(const Allocation& allocation) {
  auto& slab = const_cast<SlabUse&>(*allocation.in);  // It is ours, and const only to others.
  COMMPOOL_DCHECK(slab.live > 0);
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
      sweep_due_ |= slab.spent();
  }
}

BufferAllocator::Choice BufferAllocator::Choose(Bytes size) {
  const Bytes span = RoundUp(size, kAlignment);
  const Plan::NodeId node = following_ ? plan_.Next(span) : Plan::kNone;
  const bool planned = node != Plan::kNone && plan_.HasOffset(node);
  const std::optional<Range> range =
      planned ? Range{plan_slab_->id, plan_.Offset(node), span} : reserved_.Take(span);
  const bool departs = following_ ? node == Plan::kNone : reserved_slabs_ > 0 && !range;
  return {size, range, node, departs, plan_.SkipsASlot(node)};
}

bool BufferAllocator::FindRoom(Choice& choice) {
  if (!choice.range) choice.range = dynamic_.Take(RoundUp(choice.size, kAlignment));
  return choice.range.has_value();
}

Allocation BufferAllocator::Commit(const Choice& choice) {
  if (choice.departs) {
    following_ = false;
    ++counts_.departures;
  }
  const Range& range = choice.range.value();
  return Issue(slabs_.at(range.slab), range.offset, choice.size, choice.node);
}

void BufferAllocator::Cancel(const Choice& choice) {
  if (!choice.range) return;
  SlabUse& slab = slabs_.at(choice.range->slab);
  if (slab.role == Role::kReserved) reserved_.Give(*choice.range);
  if (slab.role != Role::kDynamic) return;
  dynamic_.Give(*choice.range);
  if (slab.live == 0) Retire(slab);
}

// Nobody else depends on this slab's layout, so a step off the plan need not sit beside it.
void BufferAllocator::LendPlanSlab() {
  if (plan_slab_ == nullptr || plan_slab_->role != Role::kPlan || is_bound_(*plan_slab_)) return;
  following_ = false;
  plan_slab_->role = Role::kDynamic;
  dynamic_.Adopt(plan_slab_->id, plan_slab_->size, plan_.LeaveAll(plan_slab_->id));
}

std::vector<SlabId> BufferAllocator::Where(
    const std::function<bool(const SlabUse&)>& wanted) const {
  std::vector<SlabId> found;
  for (const auto& [id, slab] : slabs_) {
    if (wanted(slab)) found.push_back(id);
  }
  return found;
}

void BufferAllocator::Add(const SlabUse& slab) {
  COMMPOOL_CHECK(slab.role != Role::kPlan);
  Insert(slab);
  if (slab.role == Role::kDynamic) dynamic_.Add(slab.id, slab.size);
  if (slab.role != Role::kReserved) return;
  DropPlan();
  learner_ = {};
}

SlabUse& BufferAllocator::Insert(const SlabUse& slab) {
  const auto [entry, is_new] = slabs_.emplace(slab.id, slab);
  COMMPOOL_CHECK(is_new && slab.live == 0);
  if (slab.role == Role::kReserved) {
    reserved_.Add(slab.id, slab.size);
    ++reserved_slabs_;
  }
  return entry->second;
}

void BufferAllocator::Retire(const std::vector<SlabId>& slabs) {
  for (const SlabId id : slabs) Retire(slabs_.at(id));
}

void BufferAllocator::Retire(SlabUse& slab) {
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

void BufferAllocator::Remove(SlabId slab) {
  COMMPOOL_CHECK(slabs_.at(slab).spent(), "a slab would go back while it is in use");
  slabs_.erase(slab);
}

BufferAllocator::Layout BufferAllocator::RetireAll() {
  Layout layout{.following = following_};
  for (auto& [id, slab] : slabs_) {
    if (slab.role != Role::kRetired)
      layout.slabs.push_back({slab.size, slab.role, &slab == plan_slab_});
    Retire(slab);
  }
  return layout;
}

void BufferAllocator::Restore(const Layout& layout, const std::vector<SlabUse>& slabs) {
  for (std::size_t i = 0; i < slabs.size(); ++i) {
    const auto& [size, role, of_plan] = layout.slabs.at(i);
    COMMPOOL_CHECK(slabs[i].size == size);
    SlabUse& slab = Insert({slabs[i].slab, slabs[i].id, size, role});
    if (of_plan) plan_slab_ = &slab;
    if (role == Role::kDynamic) dynamic_.Adopt(slab.id, size, {});
  }
  following_ = layout.following;
}

BufferAllocator::Boundary BufferAllocator::EndStep() {
  const bool kept_to_plan = following_ && PlanSlabHasOnlySlots();
  if (kept_to_plan) Retire(dynamic_.EndPlannedStep());
  // A carried buffer that has no slot may since have earned one.
  const bool all_planned = counts_.acquires - counts_.planned_acquires == unplanned_before_step_;
  bool known_kind = false;
  if (!(kept_to_plan && all_planned) && reserved_slabs_ == 0) {
    if (std::optional<Step> step = recorder_.Recorded()) {
      known_kind = learner_.Observe(std::move(*step), recorder_.SlotsNeeded());
    }
  }
  ++counts_.steps;
  BeginStep();
  if (known_kind && !following_ && plan_.extent() > 0) learner_.Invalidate();
  return {kept_to_plan, learner_.EndStep()};
}

// The step follows the plan if the plan's slab is there, and empty but for its slots.
void BufferAllocator::BeginStep() {
  CheckInvariants();
  recorder_.BeginStep();
  layout_ = {};
  unplanned_before_step_ = counts_.acquires - counts_.planned_acquires;
  following_ = plan_slab_ != nullptr && PlanSlabHasOnlySlots();
  if (!following_) return LendPlanSlab();
  if (plan_slab_->role == Role::kDynamic) dynamic_.Remove(plan_slab_->id);
  plan_slab_->role = Role::kPlan;
  plan_.BeginStep();
}

const SlabUse* BufferAllocator::VacantPlanSlab() const {
  return following_ && plan_slab_->live == 0 ? plan_slab_ : nullptr;
}

void BufferAllocator::Follow(Plan plan, std::optional<SlabUse> slab) {
  if (slab) plan_slab_ = &Insert(*slab);
  COMMPOOL_CHECK(plan_slab_ != nullptr && plan_slab_->live == 0 &&
                 plan.extent() <= plan_slab_->size);
  plan_slab_->role = Role::kPlan;
  plan_ = std::move(plan);
  following_ = true;
  ++counts_.plans;
}

void BufferAllocator::DropPlan() {
  if (plan_slab_ != nullptr && plan_slab_->role == Role::kPlan) Retire(*plan_slab_);
  plan_slab_ = nullptr;
  plan_ = {};
}

// A capture can lease nothing, and its step boundaries are not marked. So where the plan has no
// place for its next buffer, a new step begins if nothing is live. If that does not help, the
// plan's slab becomes an arena for the rest of the capture, alike on every rank.
void BufferAllocator::StayInPlanSlab(Bytes size) {
  const Bytes span = RoundUp(size, kAlignment);
  if (!following_ || plan_.Next(span) != Plan::kNone || span > plan_slab_->size) return;
  if (plan_slab_->live == 0) BeginStep();
  if (plan_.Next(span) != Plan::kNone) return;
  following_ = false;
  plan_slab_->role = Role::kReserved;
  reserved_.Add(plan_slab_->id, plan_slab_->size, plan_.LeaveAll(plan_slab_->id));
  ++reserved_slabs_;
}

void BufferAllocator::ReleaseInGraph(const Allocation& allocation) {
  released_in_graph_.push_back(allocation.range());
  ++counts_.pinned_buffers;
  Release(allocation);
}

// A slab that the caller has reserved may serve other graphs and steps too. Any other is now the
// graph's alone, and a step that runs outside the graph is planned into a new one.
void BufferAllocator::PinGraph() {
  if (plan_slab_ != nullptr && plan_slab_->role == Role::kReserved) Retire(*plan_slab_);
  if (released_in_graph_.empty()) return;
  for (const Range& range : std::exchange(released_in_graph_, {})) {
    SlabUse& slab = slabs_.at(range.slab);
    const bool shared = slab.role == Role::kReserved;
    if (!shared) Retire(slab);
    for (const Range& pin : shared ? reserved_.TakeWithin(range) : std::vector{range}) {
      pins_.push_back(pin);
      ++slab.live;
    }
  }
  BeginStep();  // What was captured is no part of the step that comes next.
}

void BufferAllocator::UnpinGraphs() {
  for (const Range& pin : std::exchange(pins_, {})) {
    SlabUse& slab = slabs_.at(pin.slab);
    --slab.live;
    if (slab.role == Role::kReserved) reserved_.Give(pin);
    sweep_due_ |= slab.spent();
  }
  counts_.pinned_buffers = 0;
}

void BufferAllocator::CheckInvariants() const {
  std::size_t live = 0;
  std::size_t reserved = 0;
  for (const auto& [id, slab] : slabs_) {
    live += slab.live;
    reserved += slab.role == Role::kReserved ? 1 : 0;
    COMMPOOL_CHECK(slab.role != Role::kPlan || &slab == plan_slab_);
  }
  COMMPOOL_CHECK(live == counts_.live_buffers + pins_.size() && reserved == reserved_slabs_);
}

}  // namespace commpool::client
