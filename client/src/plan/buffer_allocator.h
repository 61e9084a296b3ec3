// Decides where in a group's slabs each buffer goes.
#pragma once

#include <functional>
#include <map>

#include "client/src/base/hash.h"
#include "client/src/plan/dynamic_arena.h"
#include "client/src/plan/learner.h"

namespace commpool::client {

// Who cuts buffers from a slab. A retired slab gives no new ones, and goes back once it is empty.
enum class Role { kRetired, kDynamic, kPlan, kReserved };

// A slab, as the allocator knows it.
struct SlabUse {
  bool spent() const { return role == Role::kRetired && live == 0; }
  // Its buffers are at the same offsets on ranks that make the same calls.
  bool laid_out() const { return role == Role::kPlan || role == Role::kReserved; }

  Slab* slab;
  SlabId id;
  Bytes size;
  Role role = Role::kRetired;
  std::size_t live = 0;  // Buffers.
};

// A buffer, as the allocator knows it.
struct Allocation {
  Range range() const { return {in->id, offset, RoundUp(size, kAlignment)}; }

  const SlabUse* in;
  Bytes offset;
  Bytes size;  // As asked for.
  Recorder::Serial serial;
  Plan::NodeId node;
};

// A buffer comes from the plan's slab, from the reserved slabs, or else from the dynamic arena.
// Live buffers never overlap. It says when it needs a slab, and never leases one. Pure.
//
// A slab is *bound* if the other ranks or NCCL depend on its layout. One that is not can be lent to
// the dynamic arena for a step that leaves the plan.
class BufferAllocator {
 public:
  struct Counts {
    Bytes live_bytes = 0;
    Bytes peak_live_bytes = 0;
    std::uint64_t live_buffers = 0;
    std::uint64_t pinned_buffers = 0;
    std::uint64_t acquires = 0;
    std::uint64_t planned_acquires = 0;
    std::uint64_t steps = 0;
    std::uint64_t plans = 0;
    std::uint64_t departures = 0;
  };

  using IsBound = std::function<bool(const SlabUse&)>;

  BufferAllocator(Bytes granularity, IsBound is_bound)
      : is_bound_(std::move(is_bound)), dynamic_(granularity) {}

  // Buffers.

  // Returns false unless there is a place that the other ranks need not hear of.
  bool TryAcquire(Bytes size, Allocation& allocation);
  void Release(const Allocation& allocation);

  // The slow way: Choose(), then FindRoom() if it has no range, then Commit() or Cancel().
  struct Choice {
    Bytes size;
    std::optional<Range> range;
    Plan::NodeId node;
    bool departs;       // From the plan, or from the reserved slabs.
    bool skips_a_slot;  // See Plan::SkipsASlot.
  };
  Choice Choose(Bytes size);
  // Returns false if the dynamic arena must grow first.
  bool FindRoom(Choice& choice);
  Allocation Commit(const Choice& choice);
  void Cancel(const Choice& choice);
  // For a step that is leaving the plan. It does nothing if the plan's slab is bound.
  void LendPlanSlab();

  // Slabs.

  const std::map<SlabId, SlabUse>& slabs() const { return slabs_; }
  std::vector<SlabId> Where(const std::function<bool(const SlabUse&)>& wanted) const;
  const DynamicArena& dynamic() const { return dynamic_; }

  // Takes a slab of any role but Role::kPlan. One that is reserved ends planning.
  void Add(const SlabUse& slab);
  void Retire(const std::vector<SlabId>& slabs);
  // REQUIRES: it is spent.
  void Remove(SlabId slab);
  // Whether a release has left a slab spent since the last call of NoteSwept().
  bool sweep_due() const { return sweep_due_; }
  void NoteSwept() { sweep_due_ = false; }

  // What a group had before it gave everything back.
  struct Layout {
    struct Shape {
      Bytes size;
      Role role;
      bool of_plan;
    };

    std::vector<Shape> slabs;
    bool following = false;
  };
  // Retires every slab, and keeps the plan.
  Layout RetireAll();
  // `slabs` are new ones of the layout's shapes, in order.
  void Restore(const Layout& layout, const std::vector<SlabUse>& slabs);

  // Steps.

  struct Boundary {
    bool kept_to_plan;
    bool wants_plan;
  };
  // Ends a step and begins the next.
  Boundary EndStep();
  // Begins a step without counting or learning the one so far.
  void BeginStep();
  // How many buffers this step has had, and a hash of their sizes and laid-out offsets.
  std::uint64_t sequence() const { return recorder_.sequence(); }
  const Hash& layout() const { return layout_; }

  // Plans.

  Learner& learner() { return learner_; }
  const Plan& plan() const { return plan_; }
  // The plan's slab if the step follows it and it is empty, and otherwise null.
  const SlabUse* VacantPlanSlab() const;
  // Follows `plan` from now on: in `slab`, or if there is none, in the vacant one.
  void Follow(Plan plan, std::optional<SlabUse> slab);
  void DropPlan();

  // Graphs. A capture reuses what it releases, as any step does. PinGraph() then keeps those bytes
  // from everything else, until UnpinGraphs(). Between the two only that capture may acquire.

  // Call it before each Choose() in a capture.
  void StayInPlanSlab(Bytes size);
  void ReleaseInGraph(const Allocation& allocation);
  void PinGraph();
  const std::vector<Range>& pins() const { return pins_; }
  void UnpinGraphs();

  const Counts& counts() const { return counts_; }

 private:
  [[gnu::always_inline]] inline Allocation Issue(SlabUse& slab, Bytes offset, Bytes size,
                                                 Plan::NodeId node);
  SlabUse& Insert(const SlabUse& slab);
  void Retire(SlabUse& slab);
  bool PlanSlabHasOnlySlots() const { return plan_slab_->live == plan_.slots_in_use(); }
  void CheckInvariants() const;

  const IsBound is_bound_;
  std::map<SlabId, SlabUse> slabs_;

  Plan plan_;
  SlabUse* plan_slab_ = nullptr;  // Has another role while it is lent to an arena.
  bool following_ = false;        // Whether this step has kept to the plan so far.
  Recorder recorder_;
  Learner learner_;

  Arena reserved_;
  std::size_t reserved_slabs_ = 0;  // While there are any, no plan is followed.
  DynamicArena dynamic_;

  std::vector<Range> released_in_graph_;  // Since the last PinGraph().
  std::vector<Range> pins_;               // Each counts as a buffer of its slab.

  Hash layout_;
  bool sweep_due_ = false;
  std::uint64_t unplanned_before_step_ = 0;
  Counts counts_;
};

}  // namespace commpool::client
