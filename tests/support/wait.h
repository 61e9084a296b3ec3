#pragma once

#include <chrono>
#include <thread>

namespace commpool::testing {

using Seconds = std::chrono::duration<double>;

// Polls `predicate` until it holds. Returns false if `limit` passes first.
template <typename Predicate>
[[nodiscard]] bool WaitUntil(Predicate predicate, Seconds limit = Seconds(30)) {
  const auto start = std::chrono::steady_clock::now();
  while (!predicate()) {
    if (std::chrono::steady_clock::now() - start > limit) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace commpool::testing
