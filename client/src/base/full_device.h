// A second try when the GPU is full. The room is often in the application's own cache.
#pragma once

#include <atomic>

#include "common/failure.h"

namespace commpool::client {

// See commpool_set_full_device_handler.
inline std::atomic<void (*)()> full_device_handler{nullptr};

// Returns `attempt()`, or the result of one more after the handler has run if `may_retry()`.
// REQUIRES: no lock is held.
auto RetryIfDeviceFull(auto attempt, auto may_retry) {
  try {
    return attempt();
  } catch (const Failure& failure) {
    const auto handler = full_device_handler.load();
    if (!failure.device_full() || handler == nullptr || !may_retry()) throw;
    handler();
  }
  return attempt();
}

auto RetryIfDeviceFull(auto attempt) {
  return RetryIfDeviceFull(attempt, [] { return true; });
}

}  // namespace commpool::client
