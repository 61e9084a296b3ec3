// Runs part of a GoogleTest test as the ranks of a job, each in a process of its own.
//
// CUDA does not survive a fork, so a rank is this program started again for the current test. Like
// a death test's child, it repeats whatever the test does before RunRanks, and ends there. What
// must happen only once, such as starting a daemon, goes under `if (!InRank())`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "commpool/commpool.hpp"
#include "tests/support/subprocess.h"

namespace commpool::testing {

// One rank's way to the others: files in a directory, as a stand-in for a job's store.
class Rank {
 public:
  Rank(std::filesystem::path store, int index, int size);

  int index() const { return index_; }
  int size() const { return size_; }

  // For one group. The n-th exchange of each rank meets the n-th of the others.
  Exchange NewExchange();

  // Every rank's `mine`. Throws if a rank does not come.
  template <typename Plain>
  std::vector<Plain> Gather(const Plain& mine) {
    std::vector<Plain> all(size_);
    GatherBytes(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  void Barrier() { Gather(0); }

 private:
  void GatherBytes(std::span<const std::byte> mine, std::span<std::byte> all);

  std::filesystem::path store_;
  int index_;
  int size_;
  int exchanges_ = 0;
  std::uint64_t gathers_ = 0;
};

bool InRank();

// Returns each rank's status: 0 unless `body` threw or failed an expectation there, or the rank was
// killed. Once one has failed the others are killed. At most one call in a test.
[[nodiscard]] std::vector<int> RunRanks(int size, const Environment& environment,
                                        const std::function<void(Rank&)>& body);

}  // namespace commpool::testing
