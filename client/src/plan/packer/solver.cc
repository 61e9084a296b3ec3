#include "client/src/plan/packer/solver.h"

#include <algorithm>
#include <utility>

#include "client/src/plan/packer/handover.h"
#include "client/src/plan/packer/sweep.h"
#include "common/check.h"

namespace commpool::client::packer {
namespace {

// With more than this for each block, there are too many layouts to backtrack through.
constexpr std::size_t kFewNeighbours = 16;

}  // namespace

Solver::Solver(Subproblem subproblem, Bytes goal)
    : subproblem_(std::move(subproblem)), goal_(goal) {
  Work work = 0;  // This much is done whatever the budget.
  SplitHandovers(subproblem_, work);
  first_fit_ = FirstFit::Make(subproblem_, work);
  if (first_fit_) Run(runners_.emplace_back(Runner{first_fit_.get()}), work);
  if (excess() == 0) return;
  sweep_ = MakeSweepSearch(subproblem_);
  Run(runners_.emplace_back(Runner{sweep_.get()}), work);
  if (!first_fit_ || excess() == 0) return;
  std::size_t neighbours = 0;
  for (const auto& others : first_fit_->neighbours()) neighbours += others.size();
  if (neighbours <= kFewNeighbours * subproblem_.blocks.size()) {
    backtracker_.emplace(subproblem_, first_fit_->neighbours());
  }
}

void Solver::Improve(Work& work) {
  COMMPOOL_DCHECK(excess() > 0);
  Runner& next = *std::ranges::min_element(runners_, {}, &Runner::due);
  if (backtracker_ && backtracker_due_ <= next.due) {
    Backtrack(work);
  } else {
    Run(next, work);
  }
}

// It aims in turn for the goal and for halfway there, first without floating blocks and then with.
void Solver::Backtrack(Work& work) {
  const Work before = work;
  const Bytes capacity = goal_ + (backtracks_ % 2 == 0 ? 0 : excess() / 2);
  const bool may_float = backtracks_++ % 4 >= 2;
  const Work allowance = 600'000 + 200 * subproblem_.blocks.size();
  if (const auto packing = backtracker_->Fit(capacity, may_float, allowance, work)) {
    // Blocks that hang from the top would otherwise have offsets that are not aligned.
    Offer(first_fit_->Compact(*packing, work));
  }
  backtracker_due_ += (work - before) / 2;  // It gets two shares.
}

void Solver::Run(Runner& runner, Work& work) {
  const Work before = work;
  Packing packing = runner.search->Attempt(goal_, work);
  if (packing.extent < runner.best_attempt) {
    runner.best_attempt = packing.extent;
    if (first_fit_ && first_fit_.get() != runner.search && packing.extent > goal_) {
      packing = first_fit_->Compact(packing, work);
    }
    runner.best_compacted = std::min(runner.best_compacted, packing.extent);
    Offer(std::move(packing));
  }
  // The further a search is behind the best, the longer it waits for its next turn.
  const Bytes percent_behind = (runner.best_compacted - best_.extent) / (goal_ / 100 + 1);
  runner.due += (work - before) * (1 + std::min<Bytes>(percent_behind, 12));
}

void Solver::Offer(Packing packing) {
  if (packing.extent < best_.extent) best_ = std::move(packing);
}

}  // namespace commpool::client::packer
