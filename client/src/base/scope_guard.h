#pragma once

#include <functional>
#include <utility>

namespace commpool::client {

// Runs a function when it is destroyed or assigned to. One that is empty, or moved from, runs none.
class [[nodiscard]] ScopeGuard {
 public:
  ScopeGuard() = default;
  explicit ScopeGuard(std::function<void()> at_end) : at_end_(std::move(at_end)) {}
  ScopeGuard(ScopeGuard&& other) noexcept : at_end_(std::exchange(other.at_end_, nullptr)) {}
  ScopeGuard& operator=(ScopeGuard other) noexcept {
    at_end_.swap(other.at_end_);
    return *this;
  }
  ~ScopeGuard() {
    if (at_end_) at_end_();
  }

 private:
  std::function<void()> at_end_;
};

}  // namespace commpool::client
