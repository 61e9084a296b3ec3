// Decides when a group's ranks must meet, and when it needs another slab or another plan.
#pragma once

#include "client/src/collective/slab_provisioner.h"

namespace commpool::client {

// Buffers leave the layout of a bound slab, and the slab itself goes back, only by agreement. The
// calls are documented in commpool.h, and may wait for the daemon, for streams and for other ranks.
// Not thread-safe.
class Placement {
 public:
  // A revocation of a bound slab needs all ranks, and steps that keep to the plan do not meet. So
  // they meet at every so many boundaries all the same.
  static constexpr std::uint64_t kSyncSteps = 128;

  // All must outlive it.
  Placement(Slabs& slabs, Registrar& registrar, Agreement& agreement, BufferAllocator& allocator,
            SlabProvisioner& provisioner, bool check)
      : slabs_(slabs),
        registrar_(registrar),
        agreement_(agreement),
        allocator_(allocator),
        provisioner_(provisioner),
        check_(check && agreement.binding()) {}

  // It calls nothing outside this process, and returns false where that is needed.
  bool TryAcquire(Bytes size, Allocation& allocation) {
    return !check_ && !provisioner_.is_behind() && allocator_.TryAcquire(size, allocation);
  }

  // What a call has to wait for. The group waits outside its gate, and then calls again with the
  // room as a top-up. So nothing in here waits for room, and `timeout` is for the daemon.
  struct Lack {
    Bytes slab = 0;    // 0 if only the daemon is missing.
    Bytes traded = 0;  // The empty slabs that will pay for a part of it.
  };

  std::optional<Lack> Acquire(Bytes size, Seconds timeout, Allocation& allocation);
  std::optional<Lack> Reserve(Bytes size, Seconds timeout);
  // Returns the empty slabs, for a top-up that may not wait while the group holds them.
  void GiveUpTrade();
  void MarkStep();
  void Trim();
  void Rebind(Exchange exchange, std::uint64_t daemon_id);

 private:
  bool WaitsTogether(Seconds timeout) const {
    return timeout > Seconds::zero() && agreement_.connected();
  }
  std::optional<Lack> LackOf(Bytes slab, const std::vector<SlabId>& trade, Seconds timeout);
  std::optional<Lack> Grow(Bytes size, Seconds timeout);
  Proposal StepSoFar(Operation operation) const;
  bool SyncRanks(Proposal proposal);
  void Replan();

  Slabs& slabs_;
  Registrar& registrar_;
  Agreement& agreement_;
  BufferAllocator& allocator_;
  SlabProvisioner& provisioner_;
  const bool check_;
  std::uint64_t acquires_at_trim_ = 0;
  std::uint64_t steps_at_rebind_ = 0;
};

}  // namespace commpool::client
