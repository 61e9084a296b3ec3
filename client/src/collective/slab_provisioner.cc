#include "client/src/collective/slab_provisioner.h"

#include <algorithm>

namespace commpool::client {

void SlabProvisioner::Grow(const DynamicArena::Growth& growth, Seconds timeout) {
  HandOverSpent();
  const ScopeGuard top_up = slabs_.TopUp(growth.size, growth.trade);
  if (slabs_.CanLease()) allocator_.Retire(growth.trade);
  SlabUse slab = Lease(growth.size, /*for_nccl=*/false, timeout);
  slab.role = Role::kDynamic;
  allocator_.Add(slab);
}

std::vector<SlabId> SlabProvisioner::WithSpent(std::vector<SlabId> trade) const {
  std::ranges::copy(allocator_.Where(&SlabUse::spent), std::back_inserter(trade));
  return trade;
}

void SlabProvisioner::Sweep() {
  HandOverSpent();
  slabs_.Sweep();
}

bool SlabProvisioner::HasSpentSlabs() const {
  return !slabs_.returned().empty() || !allocator_.Where(&SlabUse::spent).empty();
}

// Bound slabs wait until the ranks meet.
void SlabProvisioner::CatchUp() {
  if (!is_behind()) return;
  if (const unsigned revocations = slabs_.revocations(); revocations != revocations_seen_) {
    revocations_seen_ = revocations;
    allocator_.Retire(allocator_.Where(
        [&](const SlabUse& slab) { return !IsBound(slab) && slab.slab->revoked(); }));
  }
  allocator_.NoteSwept();
  Sweep();
}

SlabUse SlabProvisioner::Establish(Bytes size, Seconds timeout) {
  std::vector<SlabUse> taken;
  try {
    DeregisterSpent();
    // In every mode, since NCCL registers the buffers of a captured collective by itself.
    agreement_.RunCollective(
        {.operation = Operation::kLease, .size = size, .layout = registrar_.communicators()},
        [&] { taken.push_back(Lease(size, /*for_nccl=*/true, timeout)); });
    registrar_.Register(*taken.front().slab);
    return taken.front();
  } catch (...) {
    CleanUpAfterFailure(taken);
    throw;
  }
}

std::vector<SlabUse> SlabProvisioner::Establish(const BufferAllocator::Layout& layout) {
  const auto registers = [&](std::size_t i) { return layout.slabs[i].role != Role::kDynamic; };
  std::vector<SlabUse> taken;
  try {
    agreement_.Gather({.operation = Operation::kResume, .layout = registrar_.communicators()}, [&] {
      for (std::size_t i = 0; i < layout.slabs.size(); ++i) {
        taken.push_back(Lease(layout.slabs[i].size, registers(i), {}));
      }
    });
    for (std::size_t i = 0; i < taken.size(); ++i) {
      if (registers(i)) registrar_.Register(*taken[i].slab);
    }
    return taken;
  } catch (...) {
    for (const SlabUse& slab : taken) slab.slab->MarkDiscard();
    CleanUpAfterFailure(taken);
    throw;
  }
}

bool SlabProvisioner::HasCollectiveWork() const {
  return std::ranges::any_of(allocator_.slabs(), [this](const auto& entry) {
    const auto& [id, slab] = entry;
    return slab.laid_out() ? registrar_.Owes(id) : slab.spent() && registrar_.IsRegistered(id);
  });
}

void SlabProvisioner::ReturnSpent() {
  try {
    DeregisterSpent();
  } catch (...) {
    CleanUpAfterFailure();
    throw;
  }
  Sweep();
}

void SlabProvisioner::RegisterLateCommunicators() {
  const auto is_late = [&](const SlabUse& slab) {
    return slab.laid_out() && registrar_.Owes(slab.id);
  };
  for (const SlabId id : allocator_.Where(is_late)) {
    try {
      registrar_.Register(slabs_.at(id));
    } catch (...) {
      allocator_.Retire({id});
      CleanUpAfterFailure();
      throw;
    }
  }
}

void SlabProvisioner::Close(bool deregister) {
  allocator_.DropPlan();
  allocator_.RetireAll();
  try {
    deregister ? registrar_.Deregister(registrar_.registered())
               : registrar_.Abandon(registrar_.registered());
  } catch (...) {
    CleanUpAfterFailure();
    throw;
  }
  Sweep();
}

SlabUse SlabProvisioner::Lease(Bytes size, bool for_nccl, Seconds timeout) {
  HandOverSpent();
  Slab& slab = slabs_.Lease(size, for_nccl, timeout);
  return {&slab, slab.id(), size};
}

// In a capture a slab can look spent while a graph is about to pin it.
void SlabProvisioner::HandOverSpent() {
  if (slabs_.frozen()) return;
  for (const SlabId id : allocator_.Where(&SlabUse::spent)) {
    if (registrar_.IsRegistered(id)) continue;
    allocator_.Remove(id);
    slabs_.Return(id);
  }
}

void SlabProvisioner::DeregisterSpent() {
  registrar_.Deregister(allocator_.Where(
      [this](const SlabUse& slab) { return slab.spent() && registrar_.IsRegistered(slab.id); }));
}

// The caller is about to throw the first failure, which says more than any that follow from it.
void SlabProvisioner::CleanUpAfterFailure(const std::vector<SlabUse>& unwanted) {
  for (const SlabUse& slab : unwanted) allocator_.Add(slab);  // With no role, each is spent.
  Quietly([&] { DeregisterSpent(); });
  Quietly([&] { Sweep(); });
}

}  // namespace commpool::client
