#include "daemon/slabs/workers.h"

#include <algorithm>
#include <system_error>

namespace commpool::daemon {

Workers::Workers(int threads) {
  for (int i = 0; i < threads; ++i) Add(/*for_good=*/true);
}

void Workers::Post(Task task) {
  {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  posted_.notify_one();
}

void Workers::Relieve() {
  workers_.remove_if([](const Worker& worker) { return worker.ended.load(); });
  std::size_t more = 0;
  {
    const MutexLock lock(mutex_);
    const bool waiting = !tasks_.empty() && busy_ == workers_.size();
    if (std::exchange(stuck_, waiting) && waiting) {
      more = std::min({tasks_.size(), workers_.size(), kMaxThreads - workers_.size()});
    }
  }
  try {
    for (; more > 0; --more) Add(/*for_good=*/false);
  } catch (const std::system_error&) {
    workers_.pop_back();  // The next call tries again.
  }
}

void Workers::Add(bool for_good) {
  Worker& worker = workers_.emplace_back();
  worker.thread = std::jthread([this, &worker, for_good](const std::stop_token& stop) {
    Work(stop, for_good);
    worker.ended = true;
  });
}

void Workers::Work(const std::stop_token& stop, bool for_good) {
  const MutexLock lock(mutex_);
  while (for_good || !tasks_.empty()) {
    posted_.wait(mutex_, stop, [this]() COMMPOOL_WHILE_LOCKED { return !tasks_.empty(); });
    if (stop.stop_requested()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    ++busy_;
    stuck_ = false;
    mutex_.Unlocked([&] { std::exchange(task, nullptr)(); });
    --busy_;
  }
}

}  // namespace commpool::daemon
