// Where each buffer of a repeating step goes.
#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "client/src/plan/arena.h"
#include "client/src/plan/recorder.h"
#include "common/check.h"

namespace commpool::client {

// A tree of the sizes that the known kinds of step ask for, in order, with an offset at each node.
// Kinds that begin alike share nodes, since nothing tells them apart until they differ. Releases
// may come in any order: a node is handed out only if the buffers last in its bytes are gone.
//
// A buffer that lives into a later step has no one offset. Those of a size take turns in a ring of
// slots, which lie above the rest. Each slot is a node outside the tree. Pure.
class Plan {
 public:
  using NodeId = std::uint32_t;
  static constexpr NodeId kNone = 0;  // The root, which is no buffer.

  struct Entry {
    std::size_t kind;
    Bytes offset;
    Use use;
  };

  // A plan that no acquire matches.
  Plan() : nodes_(1) {}
  explicit Plan(std::span<const Step> kinds, const Slots& slots = {});

  // The node for the step's next buffer, or kNone if that buffer departs from the plan.
  NodeId Next(Bytes size) const {
    const NodeId id = Child(cursor_, size);
    if (nodes_[id].ring != kNoRing) return FreeSlot(rings_[nodes_[id].ring]);
    for (std::uint32_t i = nodes_[id].blockers_begin; i < nodes_[id].blockers_end; ++i) {
      if (nodes_[blockers_[i]].live) return kNone;
    }
    return id;
  }

  // False for a carried buffer of a size that has no slots, which must be placed elsewhere.
  bool HasOffset(NodeId id) const { return !nodes_[id].carried; }
  // Whether the node is a slot that is not next in its ring, since that is still in use. Only then
  // does an offset depend on the order of releases.
  bool SkipsASlot(NodeId id) const {
    return nodes_[id].ring != kNoRing && id != rings_[nodes_[id].ring].next;
  }
  Bytes Offset(NodeId id) const { return nodes_[id].offset; }

  // REQUIRES: `id` came from Next().
  void Enter(NodeId id) {
    Node& node = nodes_[id];
    COMMPOOL_DCHECK(id != kNone && !node.live);
    node.live = !node.carried;
    cursor_ = node.ring == kNoRing ? id : EnterSlot(id);
  }
  void Leave(NodeId id) {
    COMMPOOL_DCHECK(nodes_[id].live);
    nodes_[id].live = false;
    if (nodes_[id].ring != kNoRing) --slots_in_use_;
  }
  std::size_t slots_in_use() const { return slots_in_use_; }
  Slots slots() const;

  // REQUIRES: every node but the slots has been left.
  void BeginStep() {
    COMMPOOL_DCHECK(std::ranges::count(nodes_, true, &Node::live) ==
                    static_cast<std::ptrdiff_t>(slots_in_use_));
    cursor_ = kNone;
  }

  // Leaves every node, and returns the ranges of `slab` that they had.
  std::vector<Range> LeaveAll(SlabId slab);

  Bytes extent() const { return extent_; }
  std::uint64_t hash() const { return hash_; }
  // Null for a plan with none. It may outlive the plan.
  const std::shared_ptr<const std::vector<Entry>>& entries() const { return entries_; }

 private:
  static constexpr std::uint32_t kNoRing = UINT32_MAX;

  struct Ring {
    NodeId begin;
    NodeId end;
    NodeId next;
  };

  struct Node {
    Bytes size = 0;
    Bytes offset = 0;
    NodeId child = kNone;
    NodeId sibling = kNone;
    // In `blockers_`: for each of this node's bytes, the node before it that last had that byte.
    std::uint32_t blockers_begin = 0;
    std::uint32_t blockers_end = 0;
    std::uint32_t ring = kNoRing;  // Of a slot, and of a carried node whose size has slots.
    bool carried = false;
    bool live = false;
  };

  NodeId Child(NodeId parent, Bytes size) const {
    NodeId id = nodes_[parent].child;
    while (id != kNone && nodes_[id].size != size) id = nodes_[id].sibling;
    return id;
  }

  using Path = std::vector<NodeId>;

  Path Insert(const Step& step);
  void Place(std::span<const Step> kinds, std::span<const Path> paths);
  void FindBlockers(const Path& path);
  void AddRings(const Slots& slots);
  NodeId FreeSlot(const Ring& ring) const;
  NodeId EnterSlot(NodeId id);

  std::vector<Node> nodes_;
  std::vector<NodeId> blockers_;
  std::vector<Ring> rings_;
  std::size_t slots_in_use_ = 0;
  std::shared_ptr<const std::vector<Entry>> entries_;
  NodeId cursor_ = kNone;
  Bytes extent_ = 0;
  std::uint64_t hash_ = 0;
};

}  // namespace commpool::client
