// The part of Placement that every rank runs at the same point: reserve, mark_step, trim and close.
#include <algorithm>

#include "client/src/collective/admission.h"
#include "client/src/group/placement.h"

namespace commpool::client {

void Placement::Reserve(Bytes size, Seconds timeout) {
  RefuseIfSuspended("reserve");
  HandleRevocations();
  const Bytes whole = RoundUp(size, slabs_.pool().granularity);
  const Deadline deadline(timeout);
  const bool waits_together = timeout > Seconds::zero() && agreement_.connected();
  std::shared_ptr<void> top_up;
  agreement_.RunCollective(
      {.operation = Operation::kReserve, .size = size, .layout = recorder_.sequence()}, [&] {
        if (!waits_together) top_up = slabs_.TopUp(whole, dynamic_.Empty(), timeout);
      });
  if (slabs_.CanLease() && slabs_.IsWithinLimit(whole)) Retire(dynamic_.Empty());
  std::optional<Admission> admission;
  if (waits_together) {
    DeregisterSpent();
    admission.emplace(slabs_, agreement_, Room::kForSlabs, whole, timeout);
  }
  Slab& slab = Establish(whole, waits_together ? Seconds::zero() : deadline.left());
  admission.reset();
  slab.role = Role::kReserved;
  reserved_.Add(slab.id, slab.size);
  ++reserved_slabs_;
  DropPlan();
  learner_ = {};
  DeregisterSpent();
  slabs_.Sweep();
  RegisterLateCommunicators();
}

void Placement::MarkStep() {
  RefuseIfSuspended("mark a step");
  HandleRevocations();
  const Proposal proposal{
      .operation = Operation::kStep, .sequence = recorder_.sequence(), .layout = layout_.value()};
  const bool kept_to_plan = following_ && plan_slab_->live == plan_.slots_in_use();
  bool known_kind = false;
  if (kept_to_plan) Retire(dynamic_.EndPlannedStep());
  // A carried buffer that has no slot may since have earned one.
  const bool all_planned = counts_.acquires - counts_.planned_acquires == unplanned_before_step_;
  if (!(kept_to_plan && all_planned) && reserved_slabs_ == 0) {
    if (std::optional<Step> step = recorder_.Recorded()) {
      known_kind = learner_.Observe(std::move(*step), recorder_.SlotsNeeded());
    }
  }
  ++counts_.steps;
  BeginStep();
  if (known_kind && !following_ && plan_.extent() > 0) learner_.Invalidate();
  bool replan = learner_.EndStep();

  // Every term is the same on ranks that have made the same calls.
  const bool must_meet =
      check_ || !kept_to_plan || replan || (counts_.steps - steps_at_rebind_) % kSyncSteps == 0 ||
      std::ranges::any_of(slabs_.all(), [this](const auto& entry) {
        const Slab& slab = entry.second;
        return slab.laid_out() ? registrar_.Owes(slab) : slab.spent() && slab.registered;
      });
  if ((must_meet || !agreement_.binding()) && SyncRanks(proposal)) replan = false;
  if (replan) Replan();
  DeregisterSpent();
  slabs_.Sweep();
  RegisterLateCommunicators();
}

void Placement::Trim() {
  HandleRevocations();
  SyncRanks(
      {.operation = Operation::kTrim, .sequence = recorder_.sequence(), .layout = layout_.value()});
  DropPlan();
  learner_ = {};
  if (suspended_) suspended_.emplace();
  acquires_at_trim_ = counts_.acquires;
  for (Slab* slab : slabs_.Where([](const Slab& s) { return s.live == 0; })) Retire(*slab);
  BeginStep();
  DeregisterSpent();
  slabs_.Sweep();
}

void Placement::Close(bool deregister) {
  suspended_.reset();
  DropPlan();
  for (Slab* slab : slabs_.Where([](const Slab&) { return true; })) Retire(*slab);
  const auto registered = slabs_.Where([](const Slab& slab) { return slab.registered; });
  try {
    if (deregister) {
      registrar_.Deregister(registered);
    } else {
      for (Slab* slab : registered) Registrar::Abandon(*slab);
    }
  } catch (...) {
    CleanUpAfterFailure();
    throw;
  }
  slabs_.Sweep();
}

// A rank that gave up on the others alone has made calls that they have not.
void Placement::Rebind(Exchange exchange, std::uint64_t daemon_id) {
  if (agreement_.Reopen(std::move(exchange), daemon_id)) {
    learner_ = {};
    BeginStep();
  }
  steps_at_rebind_ = counts_.steps;
  registrar_.Clear();
}

// The step follows the plan if the plan's slab is there, and empty but for its slots.
void Placement::BeginStep() {
  recorder_.BeginStep();
  layout_ = {};
  unplanned_before_step_ = counts_.acquires - counts_.planned_acquires;
  following_ = plan_slab_ != nullptr && plan_slab_->live == plan_.slots_in_use();
  if (following_) {
    if (plan_slab_->role == Role::kDynamic) dynamic_.Remove(plan_slab_->id);
    plan_slab_->role = Role::kPlan;
    plan_.BeginStep();
  } else if (plan_slab_ != nullptr && plan_slab_->role == Role::kPlan && !IsBound(*plan_slab_)) {
    LendPlanSlab();
  }
}

// Compares the ranks' states. If a bound slab is revoked on any of them, all retire their bound
// slabs and start to learn again; returns whether they did.
bool Placement::SyncRanks(Proposal proposal) {
  const auto bound = slabs_.Where([this](const Slab& slab) { return IsBound(slab); });
  if (agreement_.binding()) {
    Hash state;
    state.Add(proposal.layout).Add(learner_.hash()).Add(registrar_.communicators());
    for (const Slab* slab : bound) state.Add(slab->size).Add(slab->live);
    proposal.layout = state.value();
  }
  bool revoked = std::ranges::any_of(
      bound, [this](const Slab* slab) { return slab->laid_out() && slabs_.IsRevoked(*slab); });
  try {
    revoked = agreement_.Any(proposal, [&] { return revoked; });
  } catch (...) {
    learner_ = {};  // What the ranks have learned may differ, and would at every later boundary.
    throw;
  }
  if (!revoked) return false;
  DropPlan();
  learner_ = {};
  for (Slab* slab : bound) Retire(*slab);
  return true;
}

void Placement::Replan() {
  // Without a daemon, on any rank, the slabs in hand are worth more than a plan.
  const bool no_daemon = !slabs_.CanLease();
  if (no_daemon && !agreement_.binding()) return;
  Plan plan = learner_.MakePlan();
  const Bytes size = RoundUp(plan.extent(), slabs_.pool().granularity);
  const bool vacant = following_ && plan_slab_->live == 0;
  // A slab that fits the new plan to within 1% saves a lease and a registration.
  const bool fits = vacant && size <= plan_slab_->size && plan_slab_->size - size <= size / 128;
  std::vector<SlabId> trade = dynamic_.Empty();
  if (vacant) trade.push_back(plan_slab_->id);
  try {
    std::shared_ptr<void> top_up;
    const auto make_sure_of_room = [&] {
      if (!fits) top_up = slabs_.TopUp(size, trade, Seconds::zero());
      return no_daemon;
    };
    const Proposal proposal{.operation = Operation::kPlan, .size = size, .layout = plan.hash()};
    if (agreement_.Any(proposal, make_sure_of_room)) return learner_.Invalidate();
    if (!fits) DropPlan();
    if (size == 0) return;
    Retire(dynamic_.Empty());
    if (!fits) plan_slab_ = &Establish(size, Seconds::zero());
  } catch (const Failure& failure) {
    learner_.Invalidate();
    // With nothing to register and nobody to agree with, a plan only saves memory and time.
    const bool optional = !agreement_.binding() && registrar_.communicators() == 0;
    if (optional && failure.code() == Code::kOutOfMemory) return;
    throw;
  }
  plan_slab_->role = Role::kPlan;
  plan_ = std::move(plan);
  following_ = true;
  ++counts_.plans;
}

// Trades the spent slabs for one that every rank has and has registered.
Slab& Placement::Establish(Bytes size, Seconds timeout) {
  try {
    DeregisterSpent();
    Slab* slab = nullptr;
    // In every mode, since NCCL registers the buffers of a captured collective by itself.
    agreement_.RunCollective(
        {.operation = Operation::kLease, .size = size, .layout = registrar_.communicators()},
        [&] { slab = &slabs_.Lease(size, /*for_nccl=*/true, timeout); });
    registrar_.Register(*slab);
    return *slab;
  } catch (...) {
    CleanUpAfterFailure();  // The new slab has no role yet, so it counts as spent.
    throw;
  }
}

void Placement::RegisterLateCommunicators() {
  for (Slab* slab : slabs_.Where([&](auto& s) { return s.laid_out() && registrar_.Owes(s); })) {
    try {
      registrar_.Register(*slab);
    } catch (...) {
      Retire(*slab);
      CleanUpAfterFailure();
      throw;
    }
  }
}

void Placement::DropPlan() {
  if (plan_slab_ != nullptr && plan_slab_->role == Role::kPlan) Retire(*plan_slab_);
  plan_slab_ = nullptr;
  plan_ = {};
}

void Placement::DeregisterSpent() {
  registrar_.Deregister(slabs_.Where([](const Slab& s) { return s.spent() && s.registered; }));
}

// The caller is about to throw the first failure, which says more than any that follow from it.
void Placement::CleanUpAfterFailure() {
  try {
    DeregisterSpent();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
  }
  try {
    slabs_.Sweep();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace commpool::client
