#include "daemon/ctl/child.h"

#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "daemon/base/text.h"

namespace commpool::daemon::ctl {

Signals::Signals() {
  // If it was inherited as ignored, the kernel would throw the children's statuses away.
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    ::sigaddset(&signals, number);
  }
  ::sigprocmask(SIG_BLOCK, &signals, &before_);
  fd_ =
      Fd(CheckErrno(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "cannot catch signals"));
}

std::optional<signalfd_siginfo> Signals::Next(std::optional<Duration> timeout) const {
  const auto milliseconds =
      timeout ? std::max(*timeout, Duration::zero()) / std::chrono::milliseconds(1) : -1;
  pollfd pending{.fd = fd_.get(), .events = POLLIN};
  ::poll(&pending, 1, static_cast<int>(milliseconds));
  signalfd_siginfo signal{};
  if (::read(fd_.get(), &signal, sizeof signal) < 0) return std::nullopt;
  return signal;
}

void Signals::Unblock() const { ::sigprocmask(SIG_SETMASK, &before_, nullptr); }

std::string DaemonProgram() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("commpoold");
}

Child::Child(const Signals& signals, const std::vector<std::string>& arguments,
             const std::function<void()>& prepare)
    : pid_(CheckErrno(::fork(), "cannot start ", arguments.front())) {
  if (pid_ != 0) return;
  prepare();
  signals.Unblock();
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  ::execvp(argv.front(), argv.data());
  const int error = errno;
  std::cerr << "commpoolctl: " << ErrnoFailure(error, "cannot run ", Quoted(argv.front())).what()
            << "\n";
  ::_exit(error == ENOENT ? 127 : 126);
}

Child::~Child() {
  if (status_) return;
  Signal(SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Child::Signal(int number) const {
  if (!status_) ::kill(pid_, number);
}

void Child::Stop(const Signals& signals) {
  Signal(SIGTERM);
  Signal(SIGCONT);
  const auto now = std::chrono::steady_clock::now;
  for (const auto end = now() + std::chrono::seconds(10); !Status() && now() < end;)
    signals.Next(end - now());
}

std::optional<int> Child::Status() {
  int status = 0;
  if (!status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return status_;
}

}  // namespace commpool::daemon::ctl
