// The daemon's numbers at one instant. It holds no text from any client.
#pragma once

#include <array>
#include <vector>

#include "daemon/engine/counters.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/reloader.h"

namespace commpool::daemon {

// In the order of Obstacle, after kNone.
inline constexpr std::array kReasonNames = {"room", "quota", "turn", "peers", "name"};

struct MetricsSnapshot {
  // A released lease is no longer there to count.
  static constexpr std::size_t kStates = IndexOf(LeaseState::kReleased);

  struct OfPool {
    PoolSpec spec;
    PoolUsage usage;
    PoolState state;
    std::array<Bytes, kStates> bytes{};
    std::array<std::array<std::uint64_t, kStates>, kKinds.size()> leases{};
    std::array<std::uint64_t, kReasonNames.size()> waiters{};
    std::array<Duration, kReasonNames.size()> oldest_wait{};
    std::uint64_t resident_regions = 0;
    std::uint64_t suspended_regions = 0;
  };

  std::vector<OfPool> pools;
  std::size_t sessions = 0;
  Limits limits;
  Counters counters;
  bool recorded = false;
  ReloadHealth reloads;
  std::chrono::system_clock::time_point start_time;
};

// One pass over the leases and the waiters. Call it on the loop.
MetricsSnapshot TakeSnapshot(const Engine& engine, const ReloadHealth& reloads);

}  // namespace commpool::daemon
