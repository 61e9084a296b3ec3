// A mutex that fields and methods can name, so that clang checks who holds it. `./dev tidy` does.
//
// The library cannot link Abseil, and Debian's absl::Mutex is not built for ThreadSanitizer.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#ifdef __clang__
#define COMMPOOL_LOCKING(attribute) __attribute__((attribute))
#else
#define COMMPOOL_LOCKING(attribute)
#endif
#define COMMPOOL_GUARDED_BY(mutex) COMMPOOL_LOCKING(guarded_by(mutex))
#define COMMPOOL_REQUIRES(mutex) COMMPOOL_LOCKING(requires_capability(mutex))
// For a lambda that a wait calls with the lock held, which clang cannot see.
#define COMMPOOL_WHILE_LOCKED COMMPOOL_LOCKING(no_thread_safety_analysis)

namespace commpool {

class COMMPOOL_LOCKING(capability("mutex")) Mutex {
 public:
  void lock() COMMPOOL_LOCKING(acquire_capability()) { mutex_.lock(); }
  void unlock() COMMPOOL_LOCKING(release_capability()) { mutex_.unlock(); }

  // Returns `call()`, which runs without the lock. The lock is taken again also if that throws.
  decltype(auto) Unlocked(const auto& call) COMMPOOL_REQUIRES(this) {
    struct Relock {
      std::mutex& mutex;
      ~Relock() { mutex.lock(); }
    };
    mutex_.unlock();
    const Relock relock{mutex_};
    return call();
  }

 private:
  friend class CondVar;

  std::mutex mutex_;
};

class COMMPOOL_LOCKING(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) COMMPOOL_LOCKING(acquire_capability(mutex)) : mutex_(mutex) {
    mutex.lock();
  }
  MutexLock(const MutexLock&) = delete;
  ~MutexLock() COMMPOOL_LOCKING(release_capability()) { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

class CondVar {
 public:
  void NotifyOne() { changed_.notify_one(); }
  void NotifyAll() { changed_.notify_all(); }

  // It may also return early for no reason.
  void WaitFor(Mutex& mutex, std::chrono::duration<double> limit) COMMPOOL_REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    changed_.wait_for(lock, limit);
    lock.release();
  }

 private:
  std::condition_variable changed_;
};

}  // namespace commpool
