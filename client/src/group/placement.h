// Decides where each of a group's buffers goes, and which slabs the group holds.
#pragma once

#include "client/src/base/hash.h"
#include "client/src/collective/registrar.h"
#include "client/src/plan/dynamic_arena.h"
#include "client/src/plan/learner.h"
#include "commpool/commpool.h"

namespace commpool::client {

// A buffer, as Placement knows it.
struct Allocation {
  Slab* slab;
  Bytes offset;
  Bytes size;  // As asked for.
  Recorder::Serial serial;
  Plan::NodeId node;

  Range range() const { return {slab->id, offset, RoundUp(size, kAlignment)}; }
};

// A buffer comes from the plan's slab, from the reserved slabs, or else from the dynamic arena.
//
// A slab is *bound* if the other ranks or NCCL depend on its layout. Buffers leave the layout of a
// bound slab, and the slab itself goes back, only by agreement. Dynamic slabs are each rank's own
// affair. Not thread-safe.
class Placement {
 public:
  // A revocation of a bound slab needs all ranks, and steps that keep to the plan do not meet. So
  // they meet at every so many boundaries all the same.
  static constexpr std::uint64_t kSyncSteps = 128;

  Placement(Slabs& slabs, Registrar& registrar, Agreement& agreement, bool check)
      : slabs_(slabs),
        registrar_(registrar),
        agreement_(agreement),
        check_(check && agreement.binding()),
        dynamic_(slabs.pool().granularity) {}

  // These two call nothing outside this process. TryAcquire returns false where that is needed.
  bool TryAcquire(Bytes size, Allocation& allocation);
  void Release(const Allocation& allocation);

  // A graph's capture reuses what it releases, as any step does. PinGraph() then keeps those bytes
  // from everything else, until UnpinGraphs(). Between the two only that capture may acquire.
  void ReleaseInGraph(const Allocation& allocation);
  void PinGraph();
  const std::vector<Range>& pins() const { return pins_; }
  void UnpinGraphs();

  // As documented in commpool.h. They may wait for the daemon, for streams and for other ranks.
  Allocation Acquire(Bytes size, Seconds timeout);
  void Reserve(Bytes size, Seconds timeout);
  void MarkStep();
  void Trim();
  void Close(bool deregister);
  void Rebind(Exchange exchange, std::uint64_t daemon_id);
  // `check` throws if this rank cannot.
  void Suspend(const std::function<void()>& check);
  void Resume(Seconds timeout);
  // The claim is the caller's to release.
  LeaseId Claim(Bytes size, Seconds timeout);

  // All but `struct_size`, and what only the Group knows.
  commpool_stats Stats() const;
  const auto& plan() const { return plan_.entries(); }

 private:
  // What a suspended group had, and takes again.
  struct Suspended {
    struct Shape {
      Bytes size;
      Role role;
      bool of_plan;
    };

    std::vector<Shape> slabs;
    bool following = false;
  };

  // In placement.cc: buffers.
  [[gnu::always_inline]] inline Allocation Issue(Slab& slab, Bytes offset, Bytes size,
                                                 Plan::NodeId node);
  Range TakeDynamic(Bytes size, Seconds timeout);
  void Grow(const DynamicArena::Growth& growth, Seconds timeout);
  void HandleRevocations();
  void LendPlanSlab();
  void Retire(Slab& slab);
  void Retire(const std::vector<SlabId>& slabs);
  bool IsBound(const Slab& slab) const;

  // In placement_graphs.cc.
  void StayInPlanSlab(Bytes size);

  // In placement_steps.cc: what happens at boundaries.
  void BeginStep();
  bool SyncRanks(Proposal proposal);
  void Replan();
  Slab& Establish(Bytes size, Seconds timeout);
  void RegisterLateCommunicators();
  void DropPlan();
  void DeregisterSpent();
  void CleanUpAfterFailure();

  // In placement_turns.cc: taking turns with other processes.
  Bytes SuspendedBytes() const;
  void Restore();
  void RefuseIfSuspended(const char* call) const;

  Slabs& slabs_;
  Registrar& registrar_;
  Agreement& agreement_;
  const bool check_;

  Plan plan_;
  Slab* plan_slab_ = nullptr;  // Has another role while it is lent to an arena.
  bool following_ = false;     // Whether this step has kept to the plan so far.
  Recorder recorder_;
  Learner learner_;

  Arena reserved_;
  std::size_t reserved_slabs_ = 0;  // While there are any, no plan is followed.
  DynamicArena dynamic_;

  std::vector<Range> released_in_graph_;  // Since the last PinGraph().
  std::vector<Range> pins_;               // Each counts as a buffer of its slab.

  Hash layout_;  // Of this step's sizes, and its offsets outside the dynamic arena.
  unsigned revocations_handled_ = 0;
  bool sweep_due_ = false;
  std::uint64_t acquires_at_trim_ = 0;
  std::uint64_t steps_at_rebind_ = 0;
  std::uint64_t unplanned_before_step_ = 0;
  std::optional<Suspended> suspended_;
  commpool_stats counts_{};
};

}  // namespace commpool::client
