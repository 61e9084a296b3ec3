// What has happened since the daemon started. The engine counts it, in plain numbers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "daemon/engine/log_events.h"

namespace commpool::daemon {

// In the order of Code.
inline constexpr std::array kCodeNames = {
    "invalid_argument", "not_found",     "out_of_memory",       "timeout",
    "unavailable",      "rank_mismatch", "failed_precondition", "permission_denied",
    "unsupported",      "internal",      "already_exists"};

struct WaitTimes {
  static constexpr std::array kBounds = {0.01, 0.1,  0.5,   1.0,   5.0,
                                         15.0, 60.0, 300.0, 900.0, 3600.0};

  void Add(Duration wait) {
    const double seconds = std::chrono::duration<double>(wait).count();
    ++counts.at(std::ranges::lower_bound(kBounds, seconds) - kBounds.begin());
    total_seconds += seconds;
  }

  std::array<std::uint64_t, kBounds.size() + 1> counts{};
  double total_seconds = 0;
};

struct Counters {
  struct OfPool {
    std::array<std::uint64_t, kKinds.size()> grants{};
    std::array<std::uint64_t, kCodeNames.size()> refusals{};
    std::array<std::uint64_t, kCauseNames.size()> events{};
  };
  struct Waits {
    WaitTimes granted;
    WaitTimes refused;
  };

  struct Switches {
    WaitTimes waits;
    WaitTimes copies;
    Bytes copied = 0;
  };

  std::vector<OfPool> pools;
  Switches suspends;
  Switches resumes;
  Waits for_room;
  Waits for_name;
};

}  // namespace commpool::daemon
