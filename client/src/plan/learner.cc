#include "client/src/plan/learner.h"

#include <algorithm>

#include "client/src/base/hash.h"

namespace commpool::client {
namespace {

constexpr std::size_t kMaxSeenOnce = 64;

std::uint64_t HashOf(const Step& step) {
  Hash hash;
  for (const Use& use : step) hash.Add(use.size).Add(use.acquired_at).Add(use.released_at);
  return hash.value();
}

}  // namespace

bool Learner::Observe(Step step, const Slots& slots) {
  if (step.empty()) return false;
  const auto add_slots = [&] {
    for (const auto& [size, count] : slots) {
      stale_ |= count > slots_[size];
      slots_[size] = std::max(slots_[size], count);
    }
  };
  if (std::ranges::find(kinds_, step) != kinds_.end()) {
    add_slots();
    return true;
  }
  if (plans_ >= kEagerPlans && std::erase(seen_once_, HashOf(step)) == 0) {
    if (seen_once_.size() == kMaxSeenOnce) seen_once_.pop_front();
    seen_once_.push_back(HashOf(step));
    return false;
  }
  add_slots();
  kinds_.push_back(std::move(step));
  std::size_t buffers = 0;
  for (const Step& kind : kinds_) buffers += kind.size();
  while (kinds_.size() > kMaxKinds || buffers > Recorder::kMaxBuffers) {
    buffers -= kinds_.front().size();
    kinds_.erase(kinds_.begin());
  }
  stale_ = true;
  return true;
}

bool Learner::EndStep() {
  if (steps_to_wait_ > 0) --steps_to_wait_;
  return stale_ && steps_to_wait_ == 0;
}

Plan Learner::MakePlan() {
  stale_ = false;
  if (++plans_ > kEagerPlans) steps_to_wait_ = std::uint64_t{1} << (plans_ - kEagerPlans);
  Plan plan(kinds_, slots_);
  slots_ = plan.slots();
  return plan;
}

std::uint64_t Learner::hash() const {
  Hash hash;
  hash.Add(stale_ ? 1 : 0).Add(steps_to_wait_);
  for (const Step& kind : kinds_) hash.Add(HashOf(kind));
  for (const auto& [size, count] : slots_) hash.Add(size).Add(count);
  for (const std::uint64_t seen : seen_once_) hash.Add(seen);
  return hash.value();
}

}  // namespace commpool::client
