// Seeded steps for a group to run, with a check that no byte is ever in two live buffers.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "commpool/commpool.hpp"

namespace commpool::testing {

inline constexpr std::uint64_t kKiB = 1 << 10;
inline constexpr std::uint64_t kMiB = 1 << 20;

// Acquires `size` bytes into `slot`, in place of what was there. A size of 0 only releases.
struct Call {
  std::size_t slot;
  std::uint64_t size;
};
using Calls = std::vector<Call>;

// A step that ends with nothing live, but for the first `carried` slots.
inline Calls RandomStep(std::mt19937& random, std::uint64_t largest, std::size_t carried = 0) {
  constexpr std::size_t kSlots = 6;
  Calls calls(10 + random() % 30);
  for (Call& call : calls) {
    call = {random() % kSlots, random() % 4 == 0 ? 0 : 1 + random() % largest};
  }
  for (std::size_t slot = carried; slot < kSlots; ++slot) calls.push_back({slot, 0});
  return calls;
}

class Workload {
 public:
  using Place = std::pair<std::uint64_t, std::uint64_t>;  // A slab and an offset.

  explicit Workload(Group& group) : group_(group) {}

  void Run(const Calls& calls) {
    for (const auto& [slot, size] : calls) {
      live_.erase(slot);
      if (size == 0) continue;
      Buffer buffer = group_.Acquire(size);
      EXPECT_EQ(buffer.offset() % 512, 0);
      for (const auto& [other_slot, other] : live_) {
        ASSERT_TRUE(other.slab() != buffer.slab() || other.offset() >= buffer.offset() + size ||
                    buffer.offset() >= other.offset() + other.size());
      }
      places_.emplace_back(buffer.slab(), buffer.offset());
      live_.emplace(slot, std::move(buffer));
    }
  }

  void Step(const Calls& calls) {
    Run(calls);
    group_.MarkStep();
  }

  const std::vector<Place>& places() const { return places_; }

 private:
  Group& group_;
  std::map<std::size_t, Buffer> live_;
  std::vector<Place> places_;
};

// Known kinds of step, new ones, cut and doubled ones, buffers that cross boundaries, and trims.
inline std::vector<Workload::Place> RunIrregularly(
    Group& group, unsigned seed, int steps, const std::function<void()>& between = [] {}) {
  std::mt19937 random(seed);
  const std::uint64_t largest = seed % 2 == 0 ? 3 * kKiB : 60 * kKiB;
  const std::vector<Calls> kinds = {RandomStep(random, largest), RandomStep(random, largest),
                                    RandomStep(random, largest, 1)};
  Workload workload(group);
  for (int step = 0; step < steps; ++step) {
    Calls calls = kinds[random() % 4 == 0 ? random() % kinds.size() : 0];
    const std::size_t at = random() % (calls.size() - 1);
    const auto twist = random() % 24;
    if (twist == 0) calls = RandomStep(random, largest, random() % 3);
    if (twist == 1) calls.resize(at);
    if (twist == 2) std::swap(calls[at], calls[at + 1]);
    if (twist == 3) workload.Run(calls);
    if (twist == 4) group.Trim();
    if (twist == 5 && seed % 3 == 0) group.Reserve(3 * largest);
    workload.Step(calls);
    between();
  }
  return workload.places();
}

}  // namespace commpool::testing
