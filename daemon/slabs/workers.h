// Threads for work that is too slow for the event loop.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "daemon/event_loop.h"

namespace commpool::daemon {

// The destructor waits for the tasks that have started, and drops the rest. Thread-safe.
class Workers {
 public:
  explicit Workers(int threads);

  void Post(Task task);

 private:
  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<Task> tasks_;  // Guarded by mutex_.
  std::vector<std::jthread> threads_;
};

}  // namespace commpool::daemon
