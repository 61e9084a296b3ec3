#include "daemon/base/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <array>
#include <span>

#include "daemon/base/log.h"

namespace commpool::daemon {
namespace {

// Makes an eventfd or a timerfd unready. Returns whether it was ready.
bool Consume(int fd) {
  std::uint64_t count = 0;
  return ::read(fd, &count, sizeof count) > 0;
}

}  // namespace

EventLoop::EventLoop()
    : epoll_(CheckErrno(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll fd")),
      wakeup_(CheckErrno(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")),
      wakeup_watch_(std::make_unique<Watch>(*this, wakeup_.get(), [this] { RunPosted(); })) {}

EventLoop::~EventLoop() = default;

void EventLoop::Run() {
  std::array<epoll_event, 64> events{};
  for (stopped_ = false; !stopped_;) {
    const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), -1);
    if (count < 0 && errno == EINTR) continue;
    CheckErrno(count, "cannot wait for events");
    for (const epoll_event& event : std::span(events).first(count)) {
      const auto found = handlers_.find(std::uint64_t{event.data.u64});
      if (found == handlers_.end()) continue;
      const std::shared_ptr<Task> handler = found->second;  // It may erase itself.
      (*handler)();
    }
  }
}

void EventLoop::Post(Task task) {
  {
    const MutexLock lock(mutex_);
    posted_.push_back(std::move(task));
    if (posted_.size() > 1) return;
  }
  ::eventfd_write(wakeup_.get(), 1);
}

void EventLoop::RunPosted() {
  Consume(wakeup_.get());
  std::vector<Task> tasks;
  {
    const MutexLock lock(mutex_);
    tasks.swap(posted_);
  }
  for (const Task& task : tasks) task();
}

Watch::Watch(EventLoop& loop, int fd, Task handler)
    : loop_(loop), fd_(fd), id_(++loop.last_handler_) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = id_}};
  CheckErrno(::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd_, &event), "cannot watch an fd");
  loop_.handlers_.emplace(id_, std::make_shared<Task>(std::move(handler)));
}

Watch::~Watch() {
  ::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.handlers_.erase(id_);
}

void Watch::WaitFor(For what) {
  if (std::exchange(what_, what) == what) return;
  epoll_event event{.events = what == For::kReading ? EPOLLIN : EPOLLOUT, .data = {.u64 = id_}};
  CheckErrno(::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event), "cannot watch an fd");
}

Ticker::Ticker(EventLoop& loop, Duration period, Task handler)
    : timer_(CheckErrno(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK),
                        "cannot create a timer")),
      watch_(loop, timer_.get(), [timer = timer_.get(), handler = std::move(handler)] {
        if (Consume(timer)) handler();
      }) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(period);
  const timespec interval{seconds.count(), (period - seconds).count()};
  const itimerspec schedule{interval, interval};
  CheckErrno(::timerfd_settime(timer_.get(), 0, &schedule, nullptr), "cannot start a timer");
}

Acceptor::Acceptor(EventLoop& loop, Fd listener, std::function<void(Fd)> handler,
                   std::function<bool()> is_ready)
    : loop_(loop),
      listener_(std::move(listener)),
      handler_(std::move(handler)),
      is_ready_(std::move(is_ready)) {
  Resume();
}

void Acceptor::Resume() {
  try {
    if (!watch_) watch_.emplace(loop_, listener_.get(), [this] { Accept(); });
  } catch (const Failure& failure) {
    Log(Level::kWarning, failure.what());
  }
}

void Acceptor::Accept() {
  if (is_ready_ && !is_ready_()) return watch_.reset();
  try {
    const int socket = ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
    handler_(Fd(CheckErrno(socket, "cannot accept a client")));
  } catch (const Failure& failure) {
    Log(Level::kWarning, failure.what());
    watch_.reset();
  }
}

}  // namespace commpool::daemon
