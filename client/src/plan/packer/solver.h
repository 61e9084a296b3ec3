// Tries every way of packing one subproblem, and keeps the best result.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "client/src/plan/packer/backtrack.h"
#include "client/src/plan/packer/first_fit.h"

namespace commpool::client::packer {

class Solver {
 public:
  // Finds a first packing. One that spans no more than `goal` is good enough.
  Solver(Subproblem subproblem, Bytes goal);

  // The searches refer to the subproblem.
  Solver(const Solver&) = delete;
  Solver& operator=(const Solver&) = delete;

  const Packing& best() const { return best_; }
  Bytes excess() const { return best_.extent - std::min(best_.extent, goal_); }

  // Does a little more work. REQUIRES: excess() > 0.
  void Improve(Work& work);

 private:
  struct Runner {
    Search* search;
    Bytes best_attempt = UINT64_MAX;
    Bytes best_compacted = UINT64_MAX;
    Work due = 0;
  };

  void Run(Runner& runner, Work& work);
  void Backtrack(Work& work);
  void Offer(Packing packing);

  Subproblem subproblem_;
  const Bytes goal_;
  std::unique_ptr<FirstFit> first_fit_;  // Null if too many blocks are live at once.
  std::unique_ptr<Search> sweep_;
  std::vector<Runner> runners_;
  std::optional<Backtracker> backtracker_;
  std::uint64_t backtracks_ = 0;
  Work backtracker_due_ = 0;
  Packing best_{.extent = UINT64_MAX};
};

}  // namespace commpool::client::packer
