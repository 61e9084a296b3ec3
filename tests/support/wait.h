#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>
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

// Call this before a fork whose child goes on to allocate. GCC 12's AddressSanitizer does not take
// its allocator's locks around a fork, so the child hangs on any that another thread was holding.
[[nodiscard]] inline bool WaitUntilOtherThreadsSleep() {
  return WaitUntil([] {
    int awake = 0;
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string stat;
      std::getline(std::ifstream(thread.path() / "stat"), stat);
      if (stat.find(") S ") == std::string::npos) ++awake;
    }
    return awake == 1;
  });
}

}  // namespace commpool::testing
