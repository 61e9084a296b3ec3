#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <utility>

#include "client/src/packer_planar.h"

namespace commpool::client::packer {
namespace {

// Walks around each face. By Euler's formula, a drawing of a connected graph has no crossings if
// and only if nodes - edges + faces = 2.
std::size_t CountFaces(const Drawing& drawing, std::span<const Edge> edges) {
  std::set<std::pair<std::uint32_t, std::uint32_t>> walked;
  std::size_t faces = 0;
  for (std::uint32_t start = 0; start < drawing.size(); ++start) {
    for (std::uint32_t edge : drawing[start]) {
      faces += walked.contains({start, edge}) ? 0 : 1;
      for (std::uint32_t node = start; walked.emplace(node, edge).second;) {
        node = edges[edge].from == node ? edges[edge].to : edges[edge].from;
        const auto next = std::ranges::find(drawing[node], edge) + 1;
        edge = next == drawing[node].end() ? drawing[node].front() : *next;
      }
    }
  }
  return faces;
}

TEST(PlanarTest, TheTwoSmallestGraphsThatMustCrossAreRefused) {
  std::vector<Edge> complete;
  std::vector<Edge> bipartite;
  for (std::uint32_t a = 0; a < 6; ++a) {
    for (std::uint32_t b = 0; b < a; ++b) {
      if (a < 5) complete.push_back({a, b});
      if (a >= 3 && b < 3) bipartite.push_back({a, b});
    }
  }
  EXPECT_FALSE(DrawPlanar(5, complete));
  EXPECT_FALSE(DrawPlanar(6, bipartite));
  EXPECT_TRUE(DrawPlanar(5, std::span(complete).subspan(1)));
  EXPECT_TRUE(DrawPlanar(6, std::span(bipartite).subspan(1)));
}

// Offers every edge in random order and keeps those that can be drawn. That must end in a
// triangulation, or some planar graph was refused.
TEST(PlanarTest, EveryPlanarGraphIsDrawnWithoutCrossings) {
  std::mt19937 random(1);
  for (std::uint32_t round = 0; round < 60; ++round) {
    const std::uint32_t nodes = 4 + round % 20;
    std::vector<Edge> edges;
    std::vector<Edge> offers;
    for (std::uint32_t a = 1; a < nodes; ++a) {
      const std::uint32_t parent = random() % a;
      for (std::uint32_t b = 0; b < a; ++b) (b == parent ? edges : offers).push_back({a, b});
    }
    edges.push_back(edges[random() % edges.size()]);  // One is doubled.
    std::ranges::shuffle(offers, random);
    for (const Edge& offer : offers) {
      edges.push_back(offer);
      if (const std::optional<Drawing> drawing = DrawPlanar(nodes, edges)) {
        ASSERT_EQ(nodes + CountFaces(*drawing, edges), edges.size() + 2) << "round " << round;
      } else {
        edges.pop_back();
      }
    }
    EXPECT_EQ(edges.size(), 3 * nodes - 6 + 1) << "round " << round;
  }
}

}  // namespace
}  // namespace commpool::client::packer
