// Packing problems for tests and benchmarks. Equal arguments give equal problems on every machine.
//
// As in a recorded step, every acquire and release has a tick of its own, items come in the order
// of their acquires, and sizes are multiples of 512.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "client/src/plan/packer/packer.h"

namespace commpool::problems {

using Problem = std::vector<client::PackItem>;

// A way to make steps of about `count` buffers.
struct Construction {
  std::string_view name;
  Problem (*make)(std::size_t count, std::uint64_t seed);
};

// Steps cut out of a rectangle of time by address, so that some packing spans exactly PeakLive().
std::span<const Construction> PerfectConstructions();

// Steps of unrelated buffers, whose best packing is unknown: from a few live at once to most.
std::span<const Construction> RandomConstructions();

// FSDP2's order of all-gather outputs and reduce-scatter inputs, for a root and `layers` units of
// a few random sizes, gathered `prefetch` units ahead.
Problem ShardedStep(std::size_t layers, std::size_t prefetch, std::uint64_t seed);

// `kinds` steps laid end to end, which begin as `step` does and share those buffers, then differ.
Problem KindsOfStep(const Problem& step, std::size_t kinds, std::uint64_t seed);

// The most bytes that are live at one time. No packing spans less.
Bytes PeakLive(std::span<const client::PackItem> items);

}  // namespace commpool::problems
