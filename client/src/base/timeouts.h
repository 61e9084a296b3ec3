// Deadlines.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/failure.h"

namespace commpool::client {

using Seconds = std::chrono::duration<double>;

// A time limit that does not run while this process is stopped. A trainer that is suspended in a
// call would otherwise wake to a timeout with the answer already waiting for it.
class RunningTimeout {
 public:
  // The longest that a caller may sleep between two calls of Spent().
  static constexpr std::chrono::milliseconds kSlice{100};

  explicit RunningTimeout(Seconds limit) : left_(limit) {}

  bool Spent() {
    const auto now = std::chrono::steady_clock::now();
    left_ -= std::min<Seconds>(now - last_, 5 * kSlice);
    last_ = now;
    return left_ <= Seconds::zero();
  }

 private:
  Seconds left_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

// What is left of one timeout that several waits share.
class Deadline {
 public:
  explicit Deadline(Seconds timeout) : timeout_(timeout) {}

  Seconds passed() const { return std::chrono::steady_clock::now() - start_; }
  bool over() const { return passed() >= timeout_; }
  // 0 only if the timeout was, since to the daemon 0 means that the caller does not wait.
  Seconds left() const { return std::min(timeout_, std::max(timeout_ - passed(), Seconds(0.001))); }

 private:
  Seconds timeout_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Polls `done` until it is true, or returns false after `limit`. For CUDA and NCCL, whose own waits
// have no deadline.
bool PollUntil(Seconds limit, auto done) {
  RunningTimeout running(limit);
  for (std::chrono::microseconds nap{1}; !done(); nap = std::min(nap * 2, decltype(nap){1000})) {
    if (running.Spent()) return false;
    std::this_thread::sleep_for(nap);
  }
  return true;
}

}  // namespace commpool::client
