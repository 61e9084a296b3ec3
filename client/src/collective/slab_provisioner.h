// Gets slabs for a group's allocator, and gives back those that it has finished with.
#pragma once

#include "client/src/collective/registrar.h"
#include "client/src/plan/buffer_allocator.h"

namespace commpool::client {

// Every rank has a slab that is laid out, or none does. Dynamic slabs are each rank's own affair. A
// slab goes back only once it is empty and deregistered. Not thread-safe.
class SlabProvisioner {
 public:
  // All must outlive it.
  SlabProvisioner(Slabs& slabs, Registrar& registrar, Agreement& agreement,
                  BufferAllocator& allocator)
      : slabs_(slabs), registrar_(registrar), agreement_(agreement), allocator_(allocator) {}

  // Whether the other ranks or NCCL depend on the slab's layout.
  bool IsBound(const SlabUse& slab) const {
    return registrar_.IsRegistered(slab.id) || (slab.laid_out() && agreement_.binding());
  }

  // These are not collective.

  // Grows the dynamic arena, on this rank alone.
  void Grow(const DynamicArena::Growth& growth, Seconds timeout);
  // All that an Establish() will give back, once the slabs in `trade` have been retired.
  std::vector<SlabId> WithSpent(std::vector<SlabId> trade) const;

  // Gives back the spent slabs that are not registered. Throws only if their streams do not finish.
  void Sweep();
  bool HasSpentSlabs() const;
  // Whether CatchUp() has anything to do. Cheap enough for every acquire.
  bool is_behind() const {
    return allocator_.sweep_due() || slabs_.revocations() != revocations_seen_;
  }
  // Retires the revoked slabs that are not bound, and sweeps.
  void CatchUp();

  // These are collective.

  // Trades the spent slabs for one that every rank has and has registered. The caller gives it to
  // the allocator.
  SlabUse Establish(Bytes size, Seconds timeout);
  // The same for every slab of a layout. REQUIRES: the slabs draw on room for them all.
  std::vector<SlabUse> Establish(const BufferAllocator::Layout& layout);
  // Whether either of the next two has to meet the other ranks.
  bool HasCollectiveWork() const;
  // Deregisters the spent slabs, and gives them back.
  void ReturnSpent();
  // Registers the laid-out slabs with the communicators that have been added since.
  void RegisterLateCommunicators();
  // Retires every slab and gives back the empty ones. Without `deregister` it is not collective.
  void Close(bool deregister);

 private:
  SlabUse Lease(Bytes size, bool for_nccl, Seconds timeout);
  void HandOverSpent();
  void DeregisterSpent();
  void CleanUpAfterFailure(const std::vector<SlabUse>& unwanted = {});

  Slabs& slabs_;
  Registrar& registrar_;
  Agreement& agreement_;
  BufferAllocator& allocator_;
  unsigned revocations_seen_ = 0;
};

}  // namespace commpool::client
