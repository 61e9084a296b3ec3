// What the steward and the script's Python have to say to each other. None of it is needed for a
// pause to be safe: it only makes the pause copy less.
#pragma once

#include <commpool/commpool.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "client/turns/base.h"
#include "common/mutex.h"

namespace commpool::turns {

class Script {
 public:
  // The numbers are those of _commpool_auto/turns.py.
  enum class Point { kStep = 0, kForward = 1, kForwardWithoutGradients = 2 };
  static constexpr std::int64_t kRunning = 0;
  static constexpr std::int64_t kWanted = -1;  // A number above 0 asks for the dead blocks.

  // ---- For Python ----

  // Waits until the state is not `seen`.
  std::int64_t AwaitChange(std::int64_t seen) {
    const MutexLock lock(mutex_);
    listens_ = true;
    while (state_ == seen) changed_.WaitFor(mutex_, Seconds(3600));
    return state_;
  }

  // An answer that comes after its pause has gone ahead without it is out of date, and is dropped.
  void Answer(std::int64_t question, std::vector<commpool_span> dead) {
    const MutexLock lock(mutex_);
    if (question != state_) return;
    dead_ = std::move(dead);
    SetLocked(kRunning);
  }

  // Stays here for as long as the steward means to pause here. Returns whether it did.
  bool Reach(Point point) {
    // A step's gradients are usually gone by the next forward, but a script may have no modules.
    const std::uint64_t step = point == Point::kStep ? ++steps_ : steps_.load();
    const std::uint64_t target = target_;
    const bool fits = point == Point::kForwardWithoutGradients ||
                      step >= target + (point == Point::kStep ? 2 : 0);
    if (target == 0 || !fits) return false;
    ++stopped_;
    PollFor(kForEver, [&] { return target_ != target; });
    --stopped_;
    return true;
  }

  // ---- For the steward ----

  std::uint64_t steps() const { return steps_; }
  bool stopped() const { return stopped_ > 0; }

  // Has the script stop once it has taken `step` steps. 0 lets it go on.
  void StopAfter(std::uint64_t step) {
    target_ = step;
    const MutexLock lock(mutex_);
    SetLocked(step > 0 ? kWanted : kRunning);
  }

  // The blocks that torch has no tensor in. REQUIRES: the gate is closed, so none can be written.
  std::vector<commpool_span> AskForDeadBlocks(Seconds patience) {
    const Seconds end = Now() + patience;
    const MutexLock lock(mutex_);
    SetLocked(++questions_);
    while (listens_ && state_ == questions_ && Now() < end) changed_.WaitFor(mutex_, end - Now());
    SetLocked(kRunning);
    return std::exchange(dead_, {});
  }

 private:
  void SetLocked(std::int64_t state) COMMPOOL_REQUIRES(mutex_) {
    state_ = state;
    changed_.NotifyAll();
  }

  std::atomic<std::uint64_t> steps_ = 0;
  std::atomic<std::uint64_t> target_ = 0;
  std::atomic<int> stopped_ = 0;
  Mutex mutex_;
  CondVar changed_;
  bool listens_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::int64_t state_ COMMPOOL_GUARDED_BY(mutex_) = kRunning;
  std::int64_t questions_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  std::vector<commpool_span> dead_ COMMPOOL_GUARDED_BY(mutex_);
};

}  // namespace commpool::turns
