#include "client/src/packer_solver.h"

#include <algorithm>
#include <utility>

#include "client/src/packer_sweep.h"
#include "client/src/packer_tiling.h"

namespace commpool::client::packer {

Solver::Solver(Puzzle puzzle, Bytes goal) : puzzle_(std::move(puzzle)), goal_(goal) {
  // Before the split, because a split on sums that are equal by chance can spoil a tiling.
  if (std::optional<Packing> tiled = Tile(puzzle_)) {
    best_ = *std::move(tiled);
    return;
  }
  Work work = 0;  // This much is done whatever the budget.
  SplitHandovers(puzzle_, work);
  AddForm(std::nullopt, work);
}

void Solver::Improve(Work& work) {
  if (++improvements_ == 1) {
    Fusion fusion(puzzle_, work);
    if (fusion.puzzle().blocks.size() < puzzle_.blocks.size()) AddForm(std::move(fusion), work);
  } else if (improvements_ == 2) {
    Puzzle plugged = puzzle_;
    PlugHoles(plugged, work);
    if (plugged.blocks.size() > puzzle_.blocks.size()) {
      AddForm(Fusion(std::move(plugged), work), work);
    }
  } else {
    Run(*std::ranges::min_element(runners_, {}, &Runner::due), work);
  }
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
