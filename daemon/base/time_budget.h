// Bounds the time that the loop spends on work which any user can ask for.
#pragma once

#include <algorithm>
#include <chrono>

namespace commpool::daemon {

// Allows a tenth of the time, of which one second can be saved up.
class TimeBudget {
 public:
  // Calls `work`, unless too much has been spent lately. Returns whether it did.
  bool Spend(const auto& work) {
    const Clock::time_point start = Clock::now();
    if (start < paid_until_) return false;
    work();
    paid_until_ = std::max(paid_until_, start - kShare * kSaved) + kShare * (Clock::now() - start);
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int kShare = 10;
  static constexpr std::chrono::seconds kSaved{1};

  Clock::time_point paid_until_ = Clock::time_point::min();
};

}  // namespace commpool::daemon
