// What the library must know of its process: whether it has forked, and whether it is exiting.
#pragma once

#include <array>
#include <atomic>
#include <concepts>
#include <functional>
#include <mutex>
#include <thread>

#include "common/posix.h"

namespace commpool::client {

// Remembers which process made an object. A forked child must leave its parent's objects alone: a
// data loader's garbage collector would otherwise release buffers that the parent still uses.
class ForkGuard {
 public:
  ForkGuard();

  bool IsHere() const { return forks_ == forks.load(std::memory_order_relaxed); }

  // Throws kFailedPrecondition in a forked child.
  void Check() const {
    if (!IsHere()) Refuse();
  }

 private:
  friend struct ForkHandlers;

  [[noreturn]] static void Refuse();

  static inline std::atomic<unsigned> forks{0};
  unsigned forks_;
};

// Makes Exiting() true before the exit handlers of anything already loaded, the CUDA driver above
// all, have run. Call it after loading such a library.
void WatchForExit();

// True once the process is exiting. Nothing is torn down then: the daemon sees the death.
bool Exiting();

// How many times this process has begun to fork.
unsigned ForkCount();

// No thread can fork while this is held.
std::unique_lock<std::mutex> HoldOffFork();

// Starts a thread with every signal blocked, so that they go to the application's threads.
std::thread StartQuietThread(const char* name, std::function<void()> run);

// An fd that a forked child does not keep. Close-on-exec is not enough: a child that never execs
// would pin a dead parent's slab, or keep its session open.
class PrivateFd {
 public:
  PrivateFd() = default;

  // Runs `open`, which returns an Fd or an empty one, so that no fork can come between.
  explicit PrivateFd(std::invocable auto open) {
    const auto no_fork = HoldOffFork();
    Track(open());
  }

  // The same for an `open` that returns an array.
  static auto Several(std::invocable auto open) {
    std::array<PrivateFd, std::tuple_size_v<decltype(open())>> owned;
    const auto no_fork = HoldOffFork();
    auto fds = open();
    for (std::size_t i = 0; i < fds.size(); ++i) owned[i].Track(std::move(fds[i]));
    return owned;
  }

  PrivateFd(PrivateFd&& other) noexcept = default;
  PrivateFd& operator=(PrivateFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~PrivateFd();

  int get() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }

 private:
  void Track(Fd fd);

  Fd fd_;
};

}  // namespace commpool::client
