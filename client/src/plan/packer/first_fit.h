// Gives blocks, one after another, the lowest room that is free for their whole lives.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "client/src/plan/packer/search.h"

namespace commpool::client::packer {

// A search over the order of the blocks. It starts with the largest, and will leave a gap for a
// later one, which suits steps with a few buffers live at once, as FSDP2's are.
class FirstFit : public Search {
 public:
  // Returns null if too many blocks are live at once: an attempt visits each such pair.
  // `subproblem` must outlive the search.
  static std::unique_ptr<FirstFit> Make(const Subproblem& subproblem, Work& work);

  FirstFit(const Subproblem& subproblem, Neighbours neighbours);

  const Neighbours& neighbours() const { return neighbours_; }

  Packing Attempt(Bytes goal, Work& work) override;

  // Lets the blocks of any packing fall into its gaps. The result is never higher.
  Packing Compact(const Packing& packing, Work& work) const;

 private:
  using Order = std::vector<std::pair<std::int64_t, std::uint32_t>>;  // Ranks and blocks.

  Packing Place(Order& order, Work& work) const;

  const std::vector<Block>& blocks_;
  const Neighbours neighbours_;
  Order order_;
  std::uint64_t attempts_ = 0;
  Random random_;
};

}  // namespace commpool::client::packer
