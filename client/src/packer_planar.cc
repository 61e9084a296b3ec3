// The left-right planarity test of de Fraysseix and Rosenstiehl, in the terms of Brandes's account.
//
// A depth-first search leaves a tree, and back edges that return to ancestors. The graph is planar
// if each back edge can be put to the left or the right of the tree so that none conflict.
#include "client/src/packer_planar.h"

#include <algorithm>
#include <list>
#include <utility>

namespace commpool::client::packer {
namespace {

using Index = std::uint32_t;
constexpr Index kNoIndex = UINT32_MAX;

// Back edges that must share a side, from the one that returns highest to the lowest.
struct Interval {
  Index low = kNoIndex;
  Index high = kNoIndex;

  bool empty() const { return high == kNoIndex; }
};

// Two intervals that must lie on opposite sides.
struct Conflict {
  Interval left;
  Interval right;
};

class Drawer {
 public:
  Drawer(Index nodes, std::span<const Edge> edges) : nodes_(nodes), arcs_(edges.size()) {
    for (Index e = 0; e < edges.size(); ++e) {
      arcs_[e].from = edges[e].from;
      arcs_[e].to = edges[e].to;
      nodes_[edges[e].from].arcs.push_back(e);
      nodes_[edges[e].to].arcs.push_back(e);
    }
  }

  std::optional<Drawing> Draw() {
    Orient();
    SortByNesting();
    if (!ChooseSides()) return std::nullopt;
    for (Index e = 0; e < arcs_.size(); ++e) arcs_[e].nesting *= ResolveSide(e);
    SortByNesting();
    return Embed();
  }

 private:
  struct Node {
    Index height = kNoIndex;
    Index parent = kNoIndex;  // The tree arc that leads here.
    std::vector<Index> arcs;  // Once oriented, only those that leave.
  };

  // An edge, directed as the search first met it.
  struct Arc {
    Index from, to;
    bool oriented = false;
    Index low, second_low;  // The two lowest heights that it or its subtree returns to.
    std::int64_t nesting = 0;
    Index lowest_return = kNoIndex;
    std::size_t conflicts_before = 0;
    Index reference = kNoIndex;  // Its side is `side` times this arc's.
    int side = 1;
  };

  bool IsTree(Index e) const { return nodes_[arcs_[e].to].parent == e; }

  // Calls enter(node, arc), which says whether to go down the arc, and later leave(node, arc). It
  // keeps its own stack, since a path can be as long as a step.
  template <typename Enter, typename Leave>
  void Walk(Enter enter, Leave leave) {
    std::vector<std::pair<Index, std::size_t>> path = {{0, 0}};
    while (true) {
      if (const auto [node, next] = path.back(); next == nodes_[node].arcs.size()) {
        path.pop_back();
        if (path.empty()) return;
      } else if (const Index e = nodes_[node].arcs[next]; enter(node, e)) {
        path.emplace_back(arcs_[e].to, 0);
        continue;
      }
      auto& [node, next] = path.back();
      leave(node, nodes_[node].arcs[next++]);
    }
  }

  void Orient() {
    nodes_[0].height = 0;
    const auto enter = [&](Index node, Index e) {
      Arc& arc = arcs_[e];
      if (std::exchange(arc.oriented, true)) return false;
      if (arc.from != node) std::swap(arc.from, arc.to);
      arc.low = arc.second_low = nodes_[node].height;
      Node& target = nodes_[arc.to];
      if (target.height != kNoIndex) {
        arc.low = target.height;
        return false;
      }
      target.parent = e;
      target.height = nodes_[node].height + 1;
      return true;
    };
    Walk(enter, [&](Index node, Index e) {
      Arc& arc = arcs_[e];
      if (arc.from != node) return;
      arc.nesting = 2 * std::int64_t{arc.low} + (arc.second_low < nodes_[node].height ? 2 : 1);
      if (nodes_[node].parent == kNoIndex) return;
      Arc& parent = arcs_[nodes_[node].parent];
      if (arc.low < parent.low) {
        parent.second_low = std::min(parent.low, arc.second_low);
        parent.low = arc.low;
      } else {
        parent.second_low =
            std::min(parent.second_low, arc.low > parent.low ? arc.low : arc.second_low);
      }
    });
    for (Index node = 0; node < nodes_.size(); ++node) {
      std::erase_if(nodes_[node].arcs, [&](Index e) { return arcs_[e].from != node; });
    }
  }

  void SortByNesting() {
    for (Node& node : nodes_) {
      std::ranges::sort(node.arcs, {}, [&](Index e) { return std::pair(arcs_[e].nesting, e); });
    }
  }

  bool ChooseSides() {
    bool planar = true;
    const auto enter = [&](Index, Index e) {
      if (!planar) return false;
      arcs_[e].conflicts_before = conflicts_.size();
      if (IsTree(e)) return true;
      arcs_[e].lowest_return = e;
      conflicts_.push_back({.right = {e, e}});
      return false;
    };
    Walk(enter, [&](Index node, Index e) {
      if (!planar) return;
      if (IsTree(e)) DropReturnsToStart(e);
      if (arcs_[e].low >= nodes_[node].height) return;
      Arc& parent = arcs_[nodes_[node].parent];
      if (e == nodes_[node].arcs[0]) {
        parent.lowest_return = arcs_[e].lowest_return;
      } else {
        planar = Constrain(arcs_[e], parent);
      }
    });
    return planar;
  }

  bool Conflicts(const Interval& interval, const Arc& arc) const {
    return !interval.empty() && arcs_[interval.high].low > arc.low;
  }

  void Append(Interval& upper, const Interval& lower) {
    if (lower.empty()) return;
    (upper.empty() ? upper.high : arcs_[upper.low].reference) = lower.high;
    upper.low = lower.low;
  }

  Conflict Pop() {
    const Conflict top = conflicts_.back();
    conflicts_.pop_back();
    return top;
  }

  // Puts the returns of `arc` on one side, and those of its elder siblings that they would cross on
  // the other.
  bool Constrain(const Arc& arc, const Arc& parent) {
    Conflict merged;
    while (conflicts_.size() > arc.conflicts_before) {
      auto [left, right] = Pop();
      if (!left.empty()) std::swap(left, right);
      if (!left.empty()) return false;
      if (arcs_[right.low].low > parent.low) {
        Append(merged.right, right);
      } else {
        arcs_[right.low].reference = parent.lowest_return;
      }
    }
    while (!conflicts_.empty() &&
           (Conflicts(conflicts_.back().left, arc) || Conflicts(conflicts_.back().right, arc))) {
      auto [left, right] = Pop();
      if (Conflicts(right, arc)) std::swap(left, right);
      if (Conflicts(right, arc)) return false;
      Append(merged.right, right);
      Append(merged.left, left);
    }
    if (!merged.left.empty() || !merged.right.empty()) conflicts_.push_back(merged);
    return true;
  }

  Index Lowest(const Conflict& conflict) const {
    const auto low = [&](const Interval& side) {
      return side.empty() ? kNoIndex : arcs_[side.low].low;
    };
    return std::min(low(conflict.left), low(conflict.right));
  }

  void Trim(Interval& interval, const Interval& opposite, Index node) {
    while (!interval.empty() && arcs_[interval.high].to == node) {
      interval.high = arcs_[interval.high].reference;
    }
    if (interval.empty() && interval.low != kNoIndex) {
      arcs_[interval.low].reference = opposite.low;
      arcs_[std::exchange(interval.low, kNoIndex)].side = -1;
    }
  }

  // Back edges that end where the finished tree arc `e` starts can cross nothing more.
  void DropReturnsToStart(Index e) {
    Arc& arc = arcs_[e];
    const Index height = nodes_[arc.from].height;
    while (!conflicts_.empty() && Lowest(conflicts_.back()) == height) {
      if (const Interval left = Pop().left; !left.empty()) arcs_[left.low].side = -1;
    }
    if (conflicts_.empty()) return;
    auto& [left, right] = conflicts_.back();
    Trim(left, right, arc.from);
    Trim(right, left, arc.from);
    if (arc.low < height) {
      const bool left_is_higher = right.empty() || Conflicts(left, arcs_[right.high]);
      arc.reference = left_is_higher ? left.high : right.high;
    }
  }

  int ResolveSide(Index e) {
    std::vector<Index> chain;
    for (Index at = e; arcs_[at].reference != kNoIndex; at = arcs_[at].reference)
      chain.push_back(at);
    for (; !chain.empty(); chain.pop_back()) {
      Arc& arc = arcs_[chain.back()];
      arc.side *= arcs_[std::exchange(arc.reference, kNoIndex)].side;
    }
    return arcs_[e].side;
  }

  Drawing Embed() {
    // Around a node come its parent, then each arc that leaves it between the back edges that
    // return from that arc's subtree on the left and on the right.
    struct Ring {
      std::list<Index> arcs;
      std::list<Index>::iterator leftmost, current;
    };
    std::vector<Ring> rings(nodes_.size());
    const auto enter = [&](Index node, Index e) {
      Ring& ring = rings[node];
      ring.leftmost = ring.current = ring.arcs.insert(ring.arcs.end(), e);
      Ring& target = rings[arcs_[e].to];
      if (IsTree(e)) {
        target.arcs.push_back(e);
      } else if (arcs_[e].side > 0) {
        target.arcs.insert(std::next(target.current), e);
      } else {
        target.leftmost = target.arcs.insert(target.leftmost, e);
      }
      return IsTree(e);
    };
    Walk(enter, [](Index, Index) {});
    Drawing drawing;
    for (const Ring& ring : rings) drawing.emplace_back(ring.arcs.begin(), ring.arcs.end());
    return drawing;
  }

  std::vector<Node> nodes_;
  std::vector<Arc> arcs_;
  std::vector<Conflict> conflicts_;
};

}  // namespace

std::optional<Drawing> DrawPlanar(std::uint32_t nodes, std::span<const Edge> edges) {
  return Drawer(nodes, edges).Draw();
}

}  // namespace commpool::client::packer
