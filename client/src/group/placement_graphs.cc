// The part of Placement that serves the capture of a CUDA graph.
#include "client/src/group/placement.h"

namespace commpool::client {

// A capture can lease nothing, and its step boundaries are not marked. So where the plan has no
// place for its next buffer, a new step begins if nothing is live. If that does not help, the
// plan's slab becomes an arena for the rest of the capture, alike on every rank.
void Placement::StayInPlanSlab(Bytes size) {
  if (!following_ || plan_.Next(size) != Plan::kNone || size > plan_slab_->size) return;
  if (plan_slab_->live == 0) BeginStep();
  if (plan_.Next(size) != Plan::kNone) return;
  following_ = false;
  plan_slab_->role = Role::kReserved;
  reserved_.Add(plan_slab_->id, plan_slab_->size, plan_.LeaveAll(plan_slab_->id));
  ++reserved_slabs_;
}

void Placement::ReleaseInGraph(const Allocation& allocation) {
  allocation.slab->discard = true;
  released_in_graph_.push_back(allocation.range());
  ++counts_.pinned_buffers;
  Release(allocation);
}

// A slab that the caller has reserved may serve other graphs and steps too. Any other is now the
// graph's alone, and a step that runs outside the graph is planned into a new one.
void Placement::PinGraph() {
  if (plan_slab_ != nullptr && plan_slab_->role == Role::kReserved) Retire(*plan_slab_);
  if (released_in_graph_.empty()) return;
  for (const Range& range : std::exchange(released_in_graph_, {})) {
    Slab& slab = slabs_.at(range.slab);
    const bool shared = slab.role == Role::kReserved;
    if (!shared) Retire(slab);
    for (const Range& pin : shared ? reserved_.TakeWithin(range) : std::vector{range}) {
      pins_.push_back(pin);
      ++slab.live;
    }
  }
  BeginStep();  // What was captured is no part of the step that comes next.
}

void Placement::UnpinGraphs() {
  for (const Range& pin : std::exchange(pins_, {})) {
    Slab& slab = slabs_.at(pin.slab);
    --slab.live;
    if (slab.role == Role::kReserved) reserved_.Give(pin);
    sweep_due_ |= slab.spent() && !slab.registered;
  }
  counts_.pinned_buffers = 0;
}

}  // namespace commpool::client
