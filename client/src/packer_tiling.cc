#include "client/src/packer_tiling.h"

#include <algorithm>
#include <utility>

#include "client/src/packer_planar.h"

namespace commpool::client::packer {

std::optional<Packing> Tile(const Puzzle& puzzle) {
  const std::uint32_t last = puzzle.sections;
  std::vector<std::int64_t> surpluses = puzzle.Surpluses();
  surpluses[0] = surpluses[last] = 0;
  if (std::ranges::any_of(surpluses, [](std::int64_t bytes) { return bytes != 0; })) {
    return std::nullopt;
  }
  std::vector<Edge> edges;
  std::vector<std::pair<std::uint32_t, std::uint32_t>> in_time;
  for (const Block& block : puzzle.blocks) {
    if (block.spans.size() > 1) return std::nullopt;
    edges.push_back({block.spans[0].from, block.spans[0].to});
    in_time.emplace_back(block.spans[0].begin, block.spans[0].from);
  }
  // An edge from the end back to the start keeps both on the outside of the drawing.
  edges.push_back({last, 0});
  const std::optional<Drawing> drawing = DrawPlanar(puzzle.handovers, edges);
  if (!drawing) return std::nullopt;

  std::ranges::sort(in_time);
  in_time.erase(std::unique(in_time.begin(), in_time.end()), in_time.end());
  std::vector<Bytes> offsets(edges.size());
  for (const auto& [time, handover] : in_time) {
    // The blocks that end here lie together, from the highest to the lowest, and those that begin
    // follow from the lowest to the highest.
    const std::vector<std::uint32_t>& ring = (*drawing)[handover];
    const auto at = [&](std::size_t i) { return ring[i % ring.size()]; };
    const auto begins = [&, node = handover](std::size_t i) { return edges[at(i)].from == node; };
    std::size_t i = 0;
    while (begins(i) || !begins(i + 1)) ++i;
    for (Bytes offset = offsets[at(i++)]; begins(i); ++i) {
      offsets[at(i)] = offset;
      offset += puzzle.blocks[at(i)].size;
    }
  }
  offsets.pop_back();
  return puzzle.PackingOf(std::move(offsets));
}

}  // namespace commpool::client::packer
