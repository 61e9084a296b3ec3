// The two ways to end a wait early: closing what it belongs to, and the application's handler.
#pragma once

#include <atomic>

#include "common/failure.h"

namespace commpool::client {

// See commpool_set_interrupt_handler.
inline std::atomic<int (*)()> interrupt_handler{nullptr};

// While it lives, this thread's waits end once `closed` is true, which any thread may make it. They
// nest, as when a turn waits for its regions and its group.
class Closable {
 public:
  // `what` is for the error: "the session". Both must outlive this.
  Closable(const std::atomic<bool>& closed, const char* what)
      : closed_(closed), what_(what), outer_(std::exchange(innermost, this)) {}
  Closable(const Closable&) = delete;
  ~Closable() { innermost = outer_; }

  static void Check() {
    for (const Closable* each = innermost; each != nullptr; each = each->outer_) {
      if (each->closed_) throw Failure(Code::kFailedPrecondition, each->what_, " is closed");
    }
  }

  // Returns `call()`, whose own calls have nothing to do with the ones in progress.
  static int Apart(int (*call)()) {
    const Closable* const inner = std::exchange(innermost, nullptr);
    const int result = call();
    innermost = inner;
    return result;
  }

 private:
  static inline thread_local const Closable* innermost = nullptr;

  const std::atomic<bool>& closed_;
  const char* const what_;
  const Closable* const outer_;
};

// While it lives, this thread's waits do not call the application's handler. It is for code that
// the application calls with a lock of its own, since Python's handler waits for the interpreter's
// lock.
class NoInterruptHandler {
 public:
  NoInterruptHandler() { ++depth; }
  NoInterruptHandler(const NoInterruptHandler&) = delete;
  ~NoInterruptHandler() { --depth; }

  static bool InForce() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

// Throws if this thread's wait is to end. The handler may make any call, so hold no lock.
inline void CheckInterrupt() {
  const auto handler = interrupt_handler.load();
  if (handler != nullptr && !NoInterruptHandler::InForce() && Closable::Apart(handler) != 0) {
    throw Failure(Code::kTimeout, "the wait was interrupted");
  }
  Closable::Check();
}

}  // namespace commpool::client
