#include "client/src/plan.h"

#include <map>

#include "client/src/hash.h"
#include "client/src/packer.h"

namespace commpool::client {

Plan::Plan(std::span<const Step> kinds) : Plan() {
  std::vector<Path> paths;
  for (const Step& step : kinds) paths.push_back(Insert(step));
  Place(kinds, paths);
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    FindBlockers(paths[kind]);
    for (std::size_t i = 0; i < paths[kind].size(); ++i) {
      const Node& node = nodes_[paths[kind][i]];
      if (!node.carried) entries_.push_back({kind, node.offset, kinds[kind][i]});
    }
  }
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
  return ranges;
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
