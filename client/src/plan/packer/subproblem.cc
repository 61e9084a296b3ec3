#include "client/src/plan/packer/subproblem.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace commpool::client::packer {
namespace {

// Deeply nested lifetimes would cost a pass over the step for each level. The search copes with
// the levels that are left.
constexpr int kMostLevels = 4;

// Numbers the sections so that two have the same number if blocks tie them together.
std::vector<std::uint32_t> TiedSections(const Subproblem& subproblem) {
  std::vector<std::uint32_t> reach(subproblem.sections);
  for (const Block& block : subproblem.blocks) {
    for (const Span& span : block.spans) reach[span.begin] = std::max(reach[span.begin], span.end);
  }
  std::vector<std::uint32_t> leader(subproblem.sections);
  for (std::uint32_t t = 0, end = 0; t < subproblem.sections; ++t) {
    leader[t] = t < end ? leader[t - 1] : t;
    end = std::max(end, reach[t]);
  }
  const auto find = [&](std::uint32_t t) {
    while (leader[t] != t) t = leader[t] = leader[leader[t]];
    return t;
  };
  for (const Block& block : subproblem.blocks) {
    for (const Span& span : block.spans) {
      const std::uint32_t first = find(block.spans[0].begin);
      leader[find(span.begin)] = first;
    }
  }
  for (std::uint32_t t = 0; t < subproblem.sections; ++t) leader[t] = find(t);
  return leader;
}

void SeparateInto(Part whole, int level, std::span<Bytes> offsets, std::vector<Part>& parts) {
  struct Piece {
    std::uint32_t sections = 0;
    Bytes beneath = 0;
    std::vector<std::uint32_t> items;
    std::vector<Block> blocks;
  };
  const std::vector<std::uint32_t> leader = TiedSections(whole.subproblem);
  std::vector<Piece> pieces(leader.size());
  for (const std::uint32_t t : leader) ++pieces[t].sections;

  for (std::size_t i = 0; i < whole.items.size(); ++i) {
    Block& block = whole.subproblem.blocks[i];
    Piece& piece = pieces[leader[block.spans[0].begin]];
    std::uint32_t length = 0;
    for (const Span& span : block.spans) length += span.end - span.begin;
    if (length == piece.sections) {
      offsets[whole.items[i]] = whole.base + piece.beneath;
      piece.beneath += block.size;
    } else {
      piece.items.push_back(whole.items[i]);
      piece.blocks.push_back(std::move(block));
    }
  }
  for (Piece& piece : pieces) {
    if (piece.items.empty()) continue;
    Part part{whole.base + piece.beneath, std::move(piece.items),
              Subproblem(std::move(piece.blocks))};
    if (piece.beneath > 0 && level < kMostLevels) {
      SeparateInto(std::move(part), level + 1, offsets, parts);
    } else {
      parts.push_back(std::move(part));
    }
  }
}

}  // namespace

Subproblem::Subproblem(std::vector<Block> unsectioned) : blocks(std::move(unsectioned)) {
  // At one time, releases sort before acquires.
  std::vector<std::pair<std::uint64_t, Span*>> events;
  events.reserve(2 * blocks.size());
  for (Block& block : blocks) {
    for (Span& span : block.spans) {
      events.emplace_back(std::uint64_t{span.begin} * 2 + 1, &span);
      events.emplace_back(std::uint64_t{span.end} * 2, &span);
    }
  }
  // Tied events get the same section, so their order does not matter.
  std::ranges::sort(events, {}, [](const auto& event) { return event.first; });
  bool acquiring = false;
  for (const auto& [key, span] : events) {
    const bool acquires = key % 2 == 1;
    if (acquiring && !acquires) ++sections;
    acquiring = acquires;
    if (acquires) {
      span->begin = span->from = sections;
    } else {
      span->end = span->to = sections;
    }
  }
  handovers = sections + 1;
}

Bytes Subproblem::Peak() const {
  std::vector<Bytes> live(sections + 1);  // First the changes, modulo 2^64.
  for (const Block& block : blocks) {
    for (const Span& span : block.spans) {
      live[span.begin] += block.size;
      live[span.end] -= block.size;
    }
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return std::ranges::max(live);
}

std::vector<std::int64_t> Subproblem::Surpluses() const {
  std::vector<Bytes> surpluses(handovers);  // Modulo 2^64.
  for (const Block& block : blocks) {
    for (const Span& span : block.spans) {
      surpluses[span.from] -= block.size;
      surpluses[span.to] += block.size;
    }
  }
  return {surpluses.begin(), surpluses.end()};
}

Packing Subproblem::PackingOf(std::vector<Bytes> offsets) const {
  Bytes extent = 0;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    extent = std::max(extent, offsets[i] + blocks[i].size);
  }
  return {std::move(offsets), extent};
}

std::vector<Part> Separate(std::span<const PackItem> items, std::span<Bytes> offsets) {
  std::vector<Block> blocks;
  blocks.reserve(items.size());
  for (const PackItem& item : items) {
    blocks.push_back({item.size, {}});
    for (const auto& [begin, end] : item.lifetimes) blocks.back().spans.push_back({begin, end});
  }
  std::vector<std::uint32_t> all(items.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<Part> parts;
  SeparateInto({0, std::move(all), Subproblem(std::move(blocks))}, 1, offsets, parts);
  return parts;
}

}  // namespace commpool::client::packer
