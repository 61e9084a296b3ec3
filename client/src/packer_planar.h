// Draws a graph in the plane without crossings.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace commpool::client::packer {

struct Edge {
  std::uint32_t from;
  std::uint32_t to;
};

// For each node, the indices of its edges in the order in which they lie around it.
using Drawing = std::vector<std::vector<std::uint32_t>>;

// Draws the nodes that are connected to node 0, or returns nullopt if edges would have to cross.
// Edges may be parallel, but may not be loops. Takes about linear time.
std::optional<Drawing> DrawPlanar(std::uint32_t nodes, std::span<const Edge> edges);

}  // namespace commpool::client::packer
