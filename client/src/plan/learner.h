// Decides which steps the plan covers, and when it is made again.
#pragma once

#include <deque>

#include "client/src/plan/plan.h"

namespace commpool::client {

// A new plan may cost a slab and a collective registration, so replanning must die away. The first
// few kinds of step join at once. A later one joins only when it has been seen twice, so steps that
// never repeat cause no plans, and the wait between plans doubles each time. Pure.
class Learner {
 public:
  static constexpr unsigned kEagerPlans = 4;
  // Past this many kinds, or Recorder::kMaxBuffers in all of them, the oldest are dropped.
  static constexpr std::size_t kMaxKinds = 16;

  // Notes a step that did not keep to the plan. Returns whether its kind is now a known one.
  bool Observe(Step step, const Slots& slots);

  // Notes that the plan has lost its slab, so that it must be made again for known kinds too.
  void Invalidate() { stale_ = true; }

  // Notes a step boundary. Returns whether to call MakePlan() at it.
  bool EndStep();

  Plan MakePlan();

  // Equal on ranks that will make the same plan at the same boundary.
  std::uint64_t hash() const;

 private:
  std::vector<Step> kinds_;
  Slots slots_;                          // For what the kinds carry over.
  std::deque<std::uint64_t> seen_once_;  // Hashes of the latest steps that have not joined.
  bool stale_ = false;
  unsigned plans_ = 0;
  std::uint64_t steps_to_wait_ = 0;
};

}  // namespace commpool::client
