#include "client/src/base/gate.h"

#include "client/src/base/interrupt.h"
#include "common/check.h"

namespace commpool::client {

void Gate::Enter() {
  COMMPOOL_CHECK(!busy());
  inside_ = std::this_thread::get_id();
}

void Gate::Leave() {
  inside_ = {};
  left_.NotifyOne();
}

ScopeGuard Gate::Pass(Mutex& mutex, Seconds timeout) {
  const MutexLock lock(mutex);
  Await(mutex, &timeout);
  Enter();
  return ScopeGuard([this, &mutex] {
    const MutexLock leaving(mutex);
    Leave();
  });
}

ScopeGuard Gate::NoteWait(Seconds timeout) {
  if (timeout <= Seconds::zero()) return {};
  ++waits_;
  return ScopeGuard([this] { --waits_; });
}

void Gate::Wait(Mutex& mutex, Seconds* timeout) {
  if (is_mine()) {
    throw Failure(Code::kFailedPrecondition, what_,
                  " was called from inside its own exchange, or from a handler that it ran");
  }
  if (patience_ == kNever) {
    throw Failure(Code::kFailedPrecondition, "another thread's call on ", what_, " is in progress");
  }
  const bool has_timeout = timeout != nullptr && *timeout > Seconds::zero();
  const Seconds limit = has_timeout ? *timeout : patience_;
  const Deadline deadline(limit);
  for (RunningTimeout behind_a_wait(kBriefWait); busy(); mutex.Unlocked(CheckInterrupt)) {
    left_.WaitFor(mutex, RunningTimeout::kSlice);
    if (!busy()) break;
    const bool waiting = waits_ > 0;
    if (deadline.over()) {
      throw Failure(Code::kTimeout, "waited ", limit.count(), " s for another thread's call on ",
                    what_, waiting ? ", which is waiting for room" : "");
    }
    if (!waiting) behind_a_wait = RunningTimeout(kBriefWait);
    if (timeout != nullptr && !has_timeout && behind_a_wait.Spent()) {
      throw Failure(Code::kOutOfMemory, "another thread is waiting for room for ", what_, ".")
          .WithAdvice("Pass timeout= to wait behind it.");
    }
  }
  // The caller may not enter. Each waiter wakes the next, so that a call's end does not wake all.
  left_.NotifyOne();
  if (has_timeout) *timeout = deadline.left();
}

}  // namespace commpool::client
