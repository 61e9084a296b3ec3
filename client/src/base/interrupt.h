// The two ways to end a wait early: closing what it belongs to, and the application's handler.
#pragma once

#include <atomic>

#include "common/failure.h"

namespace commpool::client {

// See commpool_set_interrupt_handler.
inline std::atomic<int (*)()> interrupt_handler{nullptr};

// While it lives, this thread's waits end once `closed` is true, which any thread may make it.
class Closable {
 public:
  // `what` is for the error: "the session". Both must outlive this.
  Closable(const std::atomic<bool>& closed, const char* what)
      : closed_(closed), what_(what), outer_(std::exchange(innermost, this)) {}
  Closable(const Closable&) = delete;
  ~Closable() { innermost = outer_; }

  static void Check() {
    if (innermost != nullptr && innermost->closed_) {
      throw Failure(Code::kFailedPrecondition, innermost->what_, " is closed");
    }
  }

 private:
  static inline thread_local const Closable* innermost = nullptr;

  const std::atomic<bool>& closed_;
  const char* const what_;
  const Closable* const outer_;
};

// Throws if this thread's wait is to end. The handler may make any call, so hold no lock.
inline void CheckInterrupt() {
  const auto handler = interrupt_handler.load();
  if (handler != nullptr && handler() != 0) {
    throw Failure(Code::kTimeout, "the wait was interrupted");
  }
  Closable::Check();
}

}  // namespace commpool::client
