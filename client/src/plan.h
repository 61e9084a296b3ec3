// Where each buffer of a repeating step goes.
#pragma once

#include <span>

#include "client/src/arena.h"
#include "client/src/recorder.h"

namespace commpool::client {

// A tree of the sizes that the known kinds of step ask for, in order, with an offset at each node.
// Kinds that begin alike share nodes, since nothing tells them apart until they differ. Releases
// may come in any order: a node is handed out only if the buffers last in its bytes are gone. Pure.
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
  explicit Plan(std::span<const Step> kinds);

  // The node for the step's next buffer, or kNone if that buffer departs from the plan.
  NodeId Next(Bytes size) const {
    const NodeId id = Child(cursor_, size);
    for (std::uint32_t i = nodes_[id].blockers_begin; i < nodes_[id].blockers_end; ++i) {
      if (nodes_[blockers_[i]].live) return kNone;
    }
    return id;
  }

  // Whether the node's buffer lives into the next step. It has no offset then.
  bool IsCarried(NodeId id) const { return nodes_[id].carried; }
  Bytes Offset(NodeId id) const { return nodes_[id].offset; }

  // REQUIRES: `id` came from Next().
  void Enter(NodeId id) {
    cursor_ = id;
    nodes_[id].live = !nodes_[id].carried;
  }
  void Leave(NodeId id) { nodes_[id].live = false; }

  // REQUIRES: every node has been left.
  void BeginStep() { cursor_ = kNone; }

  // Leaves every node, and returns the ranges of `slab` that they had.
  std::vector<Range> LeaveAll(SlabId slab);

  Bytes extent() const { return extent_; }
  std::uint64_t hash() const { return hash_; }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  struct Node {
    Bytes size = 0;
    Bytes offset = 0;
    NodeId child = kNone;
    NodeId sibling = kNone;
    // In `blockers_`: for each of this node's bytes, the node before it that last had that byte.
    std::uint32_t blockers_begin = 0;
    std::uint32_t blockers_end = 0;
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

  std::vector<Node> nodes_;
  std::vector<NodeId> blockers_;
  std::vector<Entry> entries_;
  NodeId cursor_ = kNone;
  Bytes extent_ = 0;
  std::uint64_t hash_ = 0;
};

}  // namespace commpool::client
