// The one thread that touches the ledger. It serves the session socket itself, so a warm lease
// costs no lock and no thread hop; other threads hand it tasks. Nothing that runs on it may block.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "common/mutex.h"
#include "common/posix.h"
#include "daemon/base/units.h"

namespace commpool::daemon {

using Task = std::function<void()>;

class Watch;

// Only Post() is thread-safe.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  // Runs handlers and tasks until one of them calls Stop().
  void Run();
  void Stop() { stopped_ = true; }

  // Runs `task` on the loop, after the tasks that were posted before it.
  void Post(Task task);

 private:
  friend class Watch;

  void RunPosted();

  Fd epoll_;
  // By a number that is never used again. An fd's is, and could bring an old event to a new owner.
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> handlers_;
  std::uint64_t last_handler_ = 0;
  bool stopped_ = false;

  Mutex mutex_;
  std::vector<Task> posted_ COMMPOOL_GUARDED_BY(mutex_);
  Fd wakeup_;
  std::unique_ptr<Watch> wakeup_watch_;
};

// Calls a handler for as long as an fd is ready or hung up. The handler may destroy its Watch.
class Watch {
 public:
  enum class For { kReading, kWriting };

  // Starts with For::kReading. `fd` must stay open for the life of the Watch.
  Watch(EventLoop& loop, int fd, Task handler);
  Watch(const Watch&) = delete;
  ~Watch();

  void WaitFor(For what);

 private:
  EventLoop& loop_;
  int fd_;
  std::uint64_t id_;
  For what_ = For::kReading;
};

// Calls a handler once in every period.
class Ticker {
 public:
  Ticker(EventLoop& loop, Duration period, Task handler);

 private:
  Fd timer_;
  Watch watch_;
};

// Takes a listening socket's connections. If that fails, or the handler throws, it rests for a
// moment: out of fds, the socket stays readable, and watching it would spin.
class Acceptor {
 public:
  // It also rests while `is_ready`, if there is one, returns false.
  Acceptor(EventLoop& loop, Fd listener, std::function<void(Fd)> handler,
           std::function<bool()> is_ready = nullptr);

  // Ends a rest.
  void Resume();

 private:
  void Accept();

  EventLoop& loop_;
  const Fd listener_;
  const std::function<void(Fd)> handler_;
  const std::function<bool()> is_ready_;
  std::optional<Watch> watch_;
  const Ticker resume_{loop_, std::chrono::milliseconds(250), [this] { Resume(); }};
};

}  // namespace commpool::daemon
