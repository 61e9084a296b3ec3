// One call at a time.
#pragma once

#include <atomic>
#include <limits>
#include <string>
#include <thread>

#include "client/src/base/scope_guard.h"
#include "client/src/base/timeouts.h"
#include "common/mutex.h"

namespace commpool::client {

// Gives one thread an object to itself, for work that is too long to hold a lock through. Unlike a
// wait for a lock, a wait here has a deadline and can be interrupted.
//
// As with a condition variable, its owner supplies the mutex, and holds it for each call unless
// that says otherwise. So a hot path can take that one lock, and find the gate free.
class Gate {
 public:
  static constexpr Seconds kNever{0};
  static constexpr Seconds kForEver{std::numeric_limits<double>::infinity()};
  // A wait for room that is shorter than this is no more than a call to the daemon.
  static constexpr Seconds kBriefWait{0.5};

  // `what` names the object in errors: "group dp". `patience` is how long a call with no timeout
  // waits for another thread's. With kNever a second call is refused, whatever its timeout.
  Gate(std::string what, Seconds patience) : what_(std::move(what)), patience_(patience) {}

  bool busy() const { return inside_ != std::thread::id(); }
  bool is_mine() const { return inside_ == std::this_thread::get_id(); }

  // Returns once nobody is inside, and takes the wait off `timeout`. That is null for a call that
  // cannot be given one. If it is 0, the caller does not wait for room, so nor does it wait behind
  // a thread that does: it gets kOutOfMemory. The wait also ends as CheckInterrupt() says.
  void Await(Mutex& mutex, Seconds* timeout = nullptr) COMMPOOL_REQUIRES(mutex) {
    if (busy()) Wait(mutex, timeout);
  }
  // REQUIRES: nobody is inside.
  void Enter();
  void Leave();

  // These two are called without the lock.

  // Waits and enters. This thread leaves when the result ends.
  ScopeGuard Pass(Mutex& mutex, Seconds timeout);
  // While the result lives, the thread inside counts as waiting for room, unless `timeout` is 0.
  ScopeGuard NoteWait(Seconds timeout);

 private:
  [[gnu::noinline]] void Wait(Mutex& mutex, Seconds* timeout) COMMPOOL_REQUIRES(mutex);

  std::thread::id inside_;
  const std::string what_;
  const Seconds patience_;
  CondVar left_;
  std::atomic<int> waits_{0};
};

}  // namespace commpool::client
