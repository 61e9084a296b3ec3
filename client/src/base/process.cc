#include "client/src/base/process.h"

#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <vector>

#include "client/src/base/scope_guard.h"

namespace commpool::client {

struct ForkHandlers {
  // Never destroyed: heartbeat threads run on while static destructors do.
  static ForkHandlers& Get() {
    static ForkHandlers* const handlers = [] {
      auto* created = new ForkHandlers;
      ::pthread_atfork(Before, [] { Get().mutex.unlock(); }, InChild);
      return created;
    }();
    return *handlers;
  }

  static void Before() {
    Get().mutex.lock();
    ++Get().begun;
  }

  static void InChild() {
    ForkHandlers& handlers = Get();
    for (const int fd : handlers.private_fds) ::close(fd);
    handlers.private_fds.clear();
    ++ForkGuard::forks;
    handlers.mutex.unlock();
  }

  std::mutex mutex;
  std::atomic<unsigned> begun{0};
  std::vector<int> private_fds;
};

namespace {

std::atomic<bool> exiting{false};

}  // namespace

ForkGuard::ForkGuard() : forks_(forks.load()) { ForkHandlers::Get(); }

void ForkGuard::Refuse() {
  throw Failure(
      Code::kFailedPrecondition,
      "this handle belongs to the parent of a forked process: connect again in the child");
}

void WatchForExit() {
  std::atexit([] { exiting = true; });
}

bool Exiting() { return exiting.load(std::memory_order_relaxed); }

unsigned ForkCount() { return ForkHandlers::Get().begun; }

std::unique_lock<std::mutex> HoldOffFork() { return std::unique_lock(ForkHandlers::Get().mutex); }

std::thread StartQuietThread(const char* name, std::function<void()> run) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const ScopeGuard restore([&] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  try {
    return std::thread([name, run = std::move(run)] {
      ::pthread_setname_np(::pthread_self(), name);
      run();
    });
  } catch (const std::system_error& error) {
    throw Failure(Code::kOutOfMemory, "cannot start a thread: ", error.what());
  }
}

void PrivateFd::Track(Fd fd) {
  if (fd) ForkHandlers::Get().private_fds.push_back(fd.get());
  fd_ = std::move(fd);
}

PrivateFd::~PrivateFd() {
  if (!fd_) return;
  const auto no_fork = HoldOffFork();
  std::erase(ForkHandlers::Get().private_fds, fd_.get());
  fd_ = Fd();
}

}  // namespace commpool::client
