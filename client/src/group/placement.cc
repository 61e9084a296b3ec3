#include "client/src/group/placement.h"

#include <algorithm>

namespace commpool::client {

std::optional<Placement::Lack> Placement::Acquire(Bytes size, Seconds timeout,
                                                  Allocation& allocation) {
  provisioner_.CatchUp();
  if (WaitsTogether(timeout) && slabs_.all().empty() && slabs_.topped_up() == 0 &&
      allocator_.counts().acquires == acquires_at_trim_) {
    return Lack{RoundUp(size, slabs_.pool().granularity)};
  }
  if (slabs_.frozen()) allocator_.StayInPlanSlab(size);
  BufferAllocator::Choice choice = allocator_.Choose(size);
  const Bytes span = RoundUp(size, kAlignment);
  const Proposal proposal{
      .operation = Operation::kAcquire,
      .size = size,
      .sequence = allocator_.sequence(),
      .layout =
          Hash(allocator_.layout()).Add(choice.range ? choice.range->offset : kMaxSize).value()};
  std::optional<Lack> lack;
  const auto find_room = [&] {
    // A request that can never be met must not take the step off its plan.
    if (choice.departs && !slabs_.frozen() && slabs_.IsWithinLimit(span)) allocator_.LendPlanSlab();
    while (!lack && !allocator_.FindRoom(choice)) lack = Grow(span, timeout);
  };
  try {
    if (check_ || choice.departs || choice.skips_a_slot) {
      agreement_.RunCollective(proposal, find_room);
    } else {
      find_room();
    }
  } catch (...) {
    allocator_.Cancel(choice);
    if (choice.range) provisioner_.Sweep();
    throw;
  }
  if (lack) {
    allocator_.Cancel(choice);
  } else {
    allocation = allocator_.Commit(choice);
  }
  return lack;
}

// A rank waits for room by itself only if it has no peers, and would give up all that it holds.
// One that waited alone could hold up its own group's peers, and they another group's.
std::optional<Placement::Lack> Placement::LackOf(Bytes slab, const std::vector<SlabId>& trade,
                                                 Seconds timeout) {
  if (timeout == Seconds::zero() || agreement_.binding() || slabs_.frozen()) return std::nullopt;
  if (!slabs_.CanLease()) return Lack{};
  const Bytes traded = slabs_.Traded(provisioner_.WithSpent(trade));
  const bool lacks = slabs_.source().session && !agreement_.connected() &&
                     traded == slabs_.reserved_bytes() && traded + slabs_.topped_up() < slab;
  return lacks && slabs_.IsWithinLimit(slab) ? std::optional(Lack{slab, traded}) : std::nullopt;
}

std::optional<Placement::Lack> Placement::Grow(Bytes size, Seconds timeout) {
  const DynamicArena& arena = allocator_.dynamic();
  if (const std::optional<Lack> daemon = LackOf(0, {}, timeout)) return daemon;
  slabs_.AwaitDaemon(timeout);
  const DynamicArena::Growth best = arena.Grow(size);
  // A refusal would use up the room that has been waited for.
  if (best != arena.GrowLeast(size) && slabs_.topped_up() == 0) {
    try {
      provisioner_.Grow(best, Seconds::zero());
      return std::nullopt;
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory) throw;
    }
  }
  const DynamicArena::Growth least = arena.GrowLeast(size);
  if (const std::optional<Lack> lack = LackOf(least.size, least.trade, timeout)) return lack;
  provisioner_.Grow(least, agreement_.connected() ? Seconds::zero() : timeout);
  return std::nullopt;
}

void Placement::GiveUpTrade() {
  allocator_.Retire(allocator_.dynamic().Empty());
  provisioner_.ReturnSpent();
}

std::optional<Placement::Lack> Placement::Reserve(Bytes size, Seconds timeout) {
  provisioner_.CatchUp();
  const Bytes whole = RoundUp(size, slabs_.pool().granularity);
  const std::vector<SlabId> trade = allocator_.dynamic().Empty();
  const bool together = WaitsTogether(timeout);
  ScopeGuard top_up;
  if (!together || slabs_.topped_up() == 0) {  // Otherwise the ranks have just waited for it.
    if (const auto lack = together ? std::nullopt : LackOf(whole, trade, timeout)) return lack;
    agreement_.RunCollective(
        {.operation = Operation::kReserve, .size = size, .layout = allocator_.sequence()}, [&] {
          if (!together) top_up = slabs_.TopUp(whole, provisioner_.WithSpent(trade));
        });
    if (slabs_.CanLease() && slabs_.IsWithinLimit(whole)) allocator_.Retire(trade);
    if (together) {
      provisioner_.ReturnSpent();
      return Lack{whole};
    }
  }
  SlabUse slab = provisioner_.Establish(whole, together ? Seconds::zero() : timeout);
  slab.role = Role::kReserved;
  allocator_.Add(slab);
  provisioner_.ReturnSpent();
  provisioner_.RegisterLateCommunicators();
  return std::nullopt;
}

void Placement::MarkStep() {
  provisioner_.CatchUp();
  const Proposal proposal = StepSoFar(Operation::kStep);
  const auto [kept_to_plan, wants_plan] = allocator_.EndStep();
  // Every term is the same on ranks that have made the same calls.
  const bool must_meet = check_ || !kept_to_plan || wants_plan ||
                         (allocator_.counts().steps - steps_at_rebind_) % kSyncSteps == 0 ||
                         provisioner_.HasCollectiveWork();
  const bool revoked = (must_meet || !agreement_.binding()) && SyncRanks(proposal);
  if (wants_plan && !revoked) Replan();
  provisioner_.ReturnSpent();
  provisioner_.RegisterLateCommunicators();
}

void Placement::Trim() {
  provisioner_.CatchUp();
  SyncRanks(StepSoFar(Operation::kTrim));
  allocator_.DropPlan();
  allocator_.learner() = {};
  acquires_at_trim_ = allocator_.counts().acquires;
  allocator_.Retire(allocator_.Where([](const SlabUse& slab) { return slab.live == 0; }));
  allocator_.BeginStep();
  provisioner_.ReturnSpent();
}

// A rank that gave up on the others alone has made calls that they have not.
void Placement::Rebind(Exchange exchange, std::uint64_t daemon_id) {
  if (agreement_.Reopen(std::move(exchange), daemon_id)) {
    allocator_.learner() = {};
    allocator_.BeginStep();
  }
  steps_at_rebind_ = allocator_.counts().steps;
  registrar_.Clear();
}

Proposal Placement::StepSoFar(Operation operation) const {
  return {.operation = operation,
          .sequence = allocator_.sequence(),
          .layout = allocator_.layout().value()};
}

// Compares the ranks' states. If a bound slab is revoked on any of them, all retire their bound
// slabs and start to learn again; returns whether they did.
bool Placement::SyncRanks(Proposal proposal) {
  const auto is_bound = [this](const SlabUse& slab) { return provisioner_.IsBound(slab); };
  Learner& learner = allocator_.learner();
  Hash state;
  if (agreement_.binding())
    state.Add(proposal.layout).Add(learner.hash()).Add(registrar_.communicators());
  bool revoked = false;
  for (const auto& [id, slab] : allocator_.slabs()) {
    if (!is_bound(slab)) continue;
    state.Add(slab.size).Add(slab.live);
    revoked |= slab.laid_out() && slab.slab->revoked();
  }
  proposal.layout = state.value();
  try {
    if (!agreement_.Any(proposal, [&] { return revoked; })) return false;
  } catch (...) {
    learner = {};  // What the ranks have learned may differ, and would at every later boundary.
    throw;
  }
  allocator_.Retire(allocator_.Where(is_bound));
  allocator_.DropPlan();
  learner = {};
  return true;
}

void Placement::Replan() {
  // Without a daemon, on any rank, the slabs in hand are worth more than a plan.
  const bool no_daemon = !slabs_.CanLease();
  if (no_daemon && !agreement_.binding()) return;
  Learner& learner = allocator_.learner();
  Plan plan = learner.MakePlan();
  const Bytes size = RoundUp(plan.extent(), slabs_.pool().granularity);
  const SlabUse* vacant = allocator_.VacantPlanSlab();
  // A slab that fits the new plan to within 1% saves a lease and a registration.
  const bool fits = vacant != nullptr && size <= vacant->size && vacant->size - size <= size / 128;
  std::vector<SlabId> trade = allocator_.dynamic().Empty();
  if (vacant != nullptr) trade.push_back(vacant->id);
  std::optional<SlabUse> slab;
  try {
    ScopeGuard top_up;
    const auto make_sure_of_room = [&] {
      if (!fits) top_up = slabs_.TopUp(size, provisioner_.WithSpent(trade));
      return no_daemon;
    };
    const Proposal proposal{.operation = Operation::kPlan, .size = size, .layout = plan.hash()};
    if (agreement_.Any(proposal, make_sure_of_room)) return learner.Invalidate();
    if (!fits) allocator_.DropPlan();
    if (size == 0) return;
    allocator_.Retire(allocator_.dynamic().Empty());
    if (!fits) slab = provisioner_.Establish(size, Seconds::zero());
  } catch (const Failure& failure) {
    learner.Invalidate();
    // With nothing to register and nobody to agree with, a plan only saves memory and time.
    const bool optional = !agreement_.binding() && registrar_.communicators() == 0;
    if (optional && failure.code() == Code::kOutOfMemory) return;
    throw;
  }
  allocator_.Follow(std::move(plan), slab);
}

}  // namespace commpool::client
