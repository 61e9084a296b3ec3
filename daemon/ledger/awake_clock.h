// The time that leases are measured in.
#pragma once

#include <algorithm>
#include <chrono>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// Counts only the time in which the daemon could have heard a heartbeat. Otherwise a daemon that
// was stopped or swapped out would wake up and expire every healthy holder.
//
// A running daemon reads the clock far more often than `longest_step`, so a longer gap between two
// readings is a stall, and counts as `longest_step`.
class AwakeClock {
 public:
  using Real = std::chrono::steady_clock::time_point;

  AwakeClock(Real start, Duration longest_step) : last_(start), longest_step_(longest_step) {}

  void SetLongestStep(Duration step) { longest_step_ = step; }

  Time Read(Real real) {
    awake_ += std::min<Duration>(real - last_, longest_step_);
    last_ = real;
    return awake_;
  }

 private:
  Real last_;
  Duration longest_step_;
  Time awake_;
};

}  // namespace commpool::daemon
