// Threads for work that is too slow for the event loop.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "common/mutex.h"
#include "daemon/base/event_loop.h"

namespace commpool::daemon {

// The destructor waits for the tasks that have started, and drops the rest. Use it on one thread.
class Workers {
 public:
  // With this many tasks blocked at once, the rest wait.
  static constexpr std::size_t kMaxThreads = 256;

  explicit Workers(int threads);

  void Post(Task task);

  // Adds threads if every one has been busy since the last call while tasks wait, so that a blocked
  // driver call holds up no other. They end when they find nothing to do.
  void Relieve();

 private:
  struct Worker {
    std::atomic<bool> ended{false};
    std::jthread thread;
  };

  void Add(bool for_good);
  void Work(const std::stop_token& stop, bool for_good);

  Mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<Task> tasks_ COMMPOOL_GUARDED_BY(mutex_);
  std::size_t busy_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  // Tasks were waiting at the last Relieve(), and none has started since.
  bool stuck_ COMMPOOL_GUARDED_BY(mutex_) = false;

  std::list<Worker> workers_;
};

}  // namespace commpool::daemon
