// Child processes, and the signals that arrive while their parent waits.
#pragma once

#include <sys/signalfd.h>
#include <sys/types.h>

#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/posix.h"
#include "daemon/base/units.h"

namespace commpool::daemon::ctl {

// From its creation on, SIGCHLD and the signals that ask a job to stop or act are read, not
// delivered. They stay blocked until the process ends, so that none can cut its clean-up short.
class Signals {
 public:
  Signals();

  // Readable while a signal is pending.
  int fd() const { return fd_.get(); }

  // Waits for the next signal, for at most `timeout` if there is one.
  std::optional<signalfd_siginfo> Next(std::optional<Duration> timeout = std::nullopt) const;

  // Puts the mask back as it was, in a child that is about to exec.
  void Unblock() const;

 private:
  sigset_t before_{};
  Fd fd_;
};

// The commpoold that lies beside this program, and how long it may take to start: cuInit can take
// tens of seconds on a node whose GPUs are cold.
std::string DaemonProgram();
inline constexpr std::chrono::seconds kLongestStart(120);

// The destructor kills a child that is still running.
class Child {
 public:
  // Forks, calls `prepare`, and executes `arguments` with a search of PATH. If that fails the child
  // says why, and exits with 127 or 126 as a shell would.
  Child(const Signals& signals, const std::vector<std::string>& arguments,
        const std::function<void()>& prepare);
  Child(const Child&) = delete;
  ~Child();

  void Signal(int number) const;

  // Asks it to end, and gives it ten seconds.
  void Stop(const Signals& signals);

  // Nullopt while it runs; then its exit status, or 128 plus the signal that killed it.
  std::optional<int> Status();

 private:
  pid_t pid_;
  std::optional<int> status_;
};

}  // namespace commpool::daemon::ctl
