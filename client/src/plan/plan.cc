#include "client/src/plan/plan.h"

#include <map>

#include "client/src/base/hash.h"
#include "client/src/plan/packer/packer.h"

namespace commpool::client {

Plan::Plan(std::span<const Step> kinds, const Slots& slots) : Plan() {
  std::vector<Path> paths;
  for (const Step& step : kinds) paths.push_back(Insert(step));
  Place(kinds, paths);
  const std::size_t first_slot = nodes_.size();
  AddRings(slots);
  std::vector<Entry> entries;
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    FindBlockers(paths[kind]);
    std::uint32_t end = 0;
    for (std::size_t i = 0; i < paths[kind].size(); ++i) {
      const Node& node = nodes_[paths[kind][i]];
      const Use& use = kinds[kind][i];
      end = std::max(end, use.released_at == Use::kCarried ? use.acquired_at + 1 : use.released_at);
      if (!node.carried) entries.push_back({kind, node.offset, use});
    }
    for (const Node& slot : std::span(nodes_).subspan(first_slot)) {
      entries.push_back({kind, slot.offset, {slot.size, 0, end}});
    }
  }
  entries_ = std::make_shared<const std::vector<Entry>>(std::move(entries));
  Hash hash;
  for (const Node& node : nodes_) {
    hash.Add(node.size).Add(node.offset).Add(node.child).Add(node.carried ? 1 : 0);
  }
  hash_ = hash.value();
}

std::vector<Range> Plan::LeaveAll(SlabId slab) {
  std::vector<Range> ranges;
  for (Node& node : nodes_) {
    if (node.live) ranges.push_back({slab, node.offset, node.size});
    node.live = false;
  }
  slots_in_use_ = 0;
  return ranges;
}

Slots Plan::slots() const {
  Slots slots;
  for (const Ring& ring : rings_) slots[nodes_[ring.begin].size] = ring.end - ring.begin;
  return slots;
}

void Plan::AddRings(const Slots& slots) {
  std::map<Bytes, std::uint32_t> ring_of;
  const std::size_t in_tree = nodes_.size();
  for (NodeId id = 1; id < in_tree; ++id) {
    const Bytes size = nodes_[id].size;
    if (!nodes_[id].carried || !slots.contains(size)) continue;
    const auto [found, is_new] = ring_of.emplace(size, rings_.size());
    nodes_[id].ring = found->second;
    if (!is_new) continue;
    const auto begin = static_cast<NodeId>(nodes_.size());
    rings_.push_back({begin, begin + slots.at(size), begin});
    for (; nodes_.size() < rings_.back().end; extent_ += size) {
      nodes_.push_back({.size = size, .offset = extent_, .ring = found->second});
    }
  }
}

Plan::NodeId Plan::FreeSlot(const Ring& ring) const {
  NodeId id = ring.next;
  while (nodes_[id].live) {
    if (++id == ring.end) id = ring.begin;
    if (id == ring.next) return kNone;
  }
  return id;
}

// Returns the node in the tree that the slot is taken for.
Plan::NodeId Plan::EnterSlot(NodeId id) {
  Ring& ring = rings_[nodes_[id].ring];
  ring.next = id + 1 == ring.end ? ring.begin : id + 1;
  ++slots_in_use_;
  return Child(cursor_, nodes_[id].size);
}

Plan::Path Plan::Insert(const Step& step) {
  Path path;
  NodeId parent = kNone;
  for (const Use& use : step) {
    NodeId id = Child(parent, use.size);
    if (id == kNone) {
      id = static_cast<NodeId>(nodes_.size());
      nodes_.push_back({.size = use.size, .sibling = nodes_[parent].child});
      nodes_[parent].child = id;
    }
    nodes_[id].carried |= use.released_at == Use::kCarried;
    path.push_back(id);
    parent = id;
  }
  return path;
}

void Plan::Place(std::span<const Step> kinds, std::span<const Path> paths) {
  std::vector<std::vector<Lifetime>> lifetimes(nodes_.size());
  std::uint32_t start = 0;  // The kinds' timelines are laid end to end.
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    std::uint32_t end = start;
    for (std::size_t i = 0; i < paths[kind].size(); ++i) {
      if (nodes_[paths[kind][i]].carried) continue;
      const Use& use = kinds[kind][i];
      lifetimes[paths[kind][i]].push_back({start + use.acquired_at, start + use.released_at});
      end = std::max(end, start + use.released_at);
    }
    start = end;
  }
  std::vector<PackItem> items;
  std::vector<NodeId> owners;
  for (NodeId id = 1; id < nodes_.size(); ++id) {
    if (nodes_[id].carried) continue;
    items.push_back({nodes_[id].size, std::move(lifetimes[id])});
    owners.push_back(id);
  }
  const Packing packing = Pack(items);
  for (std::size_t i = 0; i < owners.size(); ++i) nodes_[owners[i]].offset = packing.offsets[i];
  extent_ = packing.extent;
}

// The last holder of each byte is enough: it was handed out only once those before it had gone.
void Plan::FindBlockers(const Path& path) {
  std::map<Bytes, NodeId> holder_from = {{0, kNone}};
  const auto split = [&](Bytes at) {
    return holder_from.emplace(at, std::prev(holder_from.upper_bound(at))->second).first;
  };
  for (const NodeId id : path) {
    Node& node = nodes_[id];
    if (node.carried) continue;
    const auto first = split(node.offset);
    const auto last = split(node.offset + node.size);
    if (node.blockers_begin == node.blockers_end) {  // Or an earlier kind has found them.
      node.blockers_begin = static_cast<std::uint32_t>(blockers_.size());
      for (auto piece = first; piece != last; ++piece) {
        if (piece->second != kNone) blockers_.push_back(piece->second);
      }
      node.blockers_end = static_cast<std::uint32_t>(blockers_.size());
    }
    first->second = id;
    holder_from.erase(std::next(first), last);
  }
}

}  // namespace commpool::client
