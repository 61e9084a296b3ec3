#include "client/src/packer_solver.h"

#include <algorithm>
#include <utility>

#include "client/src/packer_sweep.h"
#include "client/src/packer_tiling.h"

namespace commpool::client::packer {
namespace {

// With more than this for each block, there are too many layouts to backtrack through.
constexpr std::size_t kFewNeighbours = 16;

}  // namespace

Solver::Solver(Puzzle puzzle, Bytes goal) : puzzle_(std::move(puzzle)), goal_(goal) {
  // Before the split, because a split on sums that are equal by chance can spoil a tiling.
  if (std::optional<Packing> tiled = Tile(puzzle_)) {
    best_ = *std::move(tiled);
    return;
  }
  Work work = 0;  // This much is done whatever the budget.
  SplitHandovers(puzzle_, work);
  AddForm(std::nullopt, work);
  if (const FirstFit* first_fit = forms_[0].first_fit.get(); first_fit != nullptr && excess() > 0) {
    std::size_t neighbours = 0;
    for (const auto& others : first_fit->neighbours()) neighbours += others.size();
    if (neighbours <= kFewNeighbours * puzzle_.blocks.size()) {
      backtracker_.emplace(puzzle_, first_fit->neighbours());
    }
  }
}

void Solver::Improve(Work& work) {
  Runner& next = *std::ranges::min_element(runners_, {}, &Runner::due);
  if (backtracker_ && backtracker_due_ <= next.due) {
    Backtrack(work);
  } else if (!std::exchange(fused_, true)) {
    Fusion fusion(puzzle_, work);
    if (fusion.puzzle().blocks.size() < puzzle_.blocks.size()) AddForm(std::move(fusion), work);
  } else if (!std::exchange(plugged_, true)) {
    Puzzle plugged = puzzle_;
    PlugHoles(plugged, work);
    if (plugged.blocks.size() > puzzle_.blocks.size()) {
      AddForm(Fusion(std::move(plugged), work), work);
    }
  } else {
    Run(next, work);
  }
}

// It aims in turn for the goal and for halfway there, first without floating blocks and then with.
void Solver::Backtrack(Work& work) {
  const Work before = work;
  const Bytes capacity = goal_ + (backtracks_ % 2 == 0 ? 0 : excess() / 2);
  const bool may_float = backtracks_++ % 4 >= 2;
  const Work allowance = 600'000 + 200 * puzzle_.blocks.size();
  if (const auto packing = backtracker_->Fit(capacity, may_float, allowance, work)) {
    // Blocks that hang from the top would otherwise have offsets that are not aligned.
    Offer(forms_[0], forms_[0].first_fit->Settle(*packing, work));
  }
  backtracker_due_ += (work - before) / 2;  // It gets two shares.
}

void Solver::AddForm(std::optional<Fusion> fusion, Work& work) {
  Form& form = forms_.emplace_back(Form{.fusion = std::move(fusion)});
  const Puzzle& puzzle = form.fusion ? form.fusion->puzzle() : puzzle_;
  if (const std::optional<Packing> tiled = Tile(puzzle)) Offer(form, *tiled);
  if (excess() == 0) return;
  form.first_fit = FirstFit::Make(puzzle, work);
  if (form.first_fit) Run(runners_.emplace_back(Runner{&form, form.first_fit.get()}), work);
  if (excess() == 0) return;
  form.sweep = MakeSweepSearch(puzzle);
  Run(runners_.emplace_back(Runner{&form, form.sweep.get()}), work);
}

void Solver::Run(Runner& runner, Work& work) {
  const Work before = work;
  Packing packing = runner.search->Attempt(goal_, work);
  if (packing.extent < runner.best_attempt) {
    runner.best_attempt = packing.extent;
    const FirstFit* first_fit = runner.form->first_fit.get();
    if (first_fit != nullptr && first_fit != runner.search && packing.extent > goal_) {
      packing = first_fit->Settle(packing, work);
    }
    runner.best_settled = std::min(runner.best_settled, packing.extent);
    Offer(*runner.form, packing);
  }
  // The further a search is behind the best, the longer it waits for its next turn.
  const Bytes percent_behind = (runner.best_settled - best_.extent) / (goal_ / 100 + 1);
  runner.due += (work - before) * (1 + std::min<Bytes>(percent_behind, 12));
}

void Solver::Offer(const Form& form, const Packing& packing) {
  if (packing.extent >= best_.extent) return;
  std::vector<Bytes> offsets = form.fusion ? form.fusion->Unfuse(packing.offsets) : packing.offsets;
  offsets.resize(puzzle_.blocks.size());  // Without the plugs.
  best_ = puzzle_.PackingOf(std::move(offsets));
}

}  // namespace commpool::client::packer
