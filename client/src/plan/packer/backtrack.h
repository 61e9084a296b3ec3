// A depth-first search in the order of time, for long steps with few buffers live at once.
#pragma once

#include <optional>
#include <unordered_set>
#include <vector>

#include "client/src/plan/packer/search.h"

namespace commpool::client::packer {

// The other searches must get every layer of a model right in the same attempt. This one repairs
// each dead end where it meets it. What matters to the future is only where the live blocks are, so
// it remembers the layouts that led nowhere, and takes about linear time.
class Backtracker {
 public:
  // Both must outlive it.
  Backtracker(const Subproblem& subproblem, const Neighbours& neighbours);

  // Looks for offsets below `capacity`, and gives up after about `allowance` of work. A block goes
  // at either end of a gap. If it `may_float`, it may also leave room there for one later block.
  std::optional<Packing> Fit(Bytes capacity, bool may_float, Work allowance, Work& work);

 private:
  // A block that is being tried at each of the offsets from `first_option` on.
  struct Choice {
    std::size_t first_option;
    std::uint64_t layout;
  };

  std::uint64_t Layout(std::uint32_t block, std::uint64_t rules) const;
  void ListOptions(std::uint32_t block, Bytes capacity, bool may_float);

  const Subproblem& subproblem_;
  const Neighbours& neighbours_;
  std::vector<std::uint32_t> order_;
  std::unordered_set<std::uint64_t> dead_ends_;  // A collision only loses an option.
  Random random_;

  std::vector<Bytes> offsets_;
  std::vector<Bytes> options_;  // Of all open choices. The last is tried next.
  std::vector<std::pair<Bytes, Bytes>> taken_;
};

}  // namespace commpool::client::packer
