#include "daemon/ctl/run.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <tuple>

#include "daemon/base/files.h"
#include "daemon/ctl/child.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/shared_daemon.h"
#include "daemon/ctl/turn_settings.h"

namespace commpool::daemon::ctl {
namespace {

namespace fs = std::filesystem;

// Removed by the destructor or, if this process is killed, by a shell that waits for that.
class TemporaryDir {
 public:
  explicit TemporaryDir(const Signals& signals) {
    // A socket's path has room for only 107 bytes.
    constexpr std::size_t kLongestParent = 64;
    std::error_code error;
    fs::path parent = fs::absolute(fs::temp_directory_path(error), error);
    if (parent.empty() || parent.native().size() > kLongestParent) parent = "/tmp";
    path_ = parent / "commpool-XXXXXX";
    if (::mkdtemp(path_.data()) == nullptr) {
      throw ErrnoFailure(errno, "cannot create a directory in ", parent);
    }
    Fd reader;
    std::tie(reader, in_use_) = NewPipe();
    const std::vector<std::string> sweep = {"/bin/sh", "-c", R"(read _; command -p rm -rf "$0")",
                                            path_};
    sweeper_.emplace(signals, sweep, [&reader] {
      ::setsid();  // So that it outlives a kill of the whole process group.
      ::dup2(reader.get(), STDIN_FILENO);
      ::close(STDOUT_FILENO);
      ::close(STDERR_FILENO);
    });
  }
  TemporaryDir(const TemporaryDir&) = delete;
  ~TemporaryDir() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  // The shell waits until every copy of this fd is closed.
  int in_use() const { return in_use_.get(); }

 private:
  std::string path_;
  Fd in_use_;
  std::optional<Child> sweeper_;
};

class PrivateDaemon {
 public:
  // The daemon inherits `keep_open`, unless that is -1.
  PrivateDaemon(const Signals& signals, const std::string& dir, int keep_open,
                const std::vector<std::string>& flags)
      : signals_(signals),
        log_(CheckErrno(::memfd_create("log", MFD_CLOEXEC), "cannot create the daemon's log")) {
    Fd ready_writer;
    std::tie(ready_, ready_writer) = NewPipe();

    std::vector<std::string> arguments = {DaemonProgram(), "--dir", dir, "--ready-fd",
                                          Cat(ready_writer.get())};
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    process_.emplace(signals, arguments, [&, parent = ::getpid()] {
      // Out of the terminal's reach: after a Ctrl-C the command still has leases to give back.
      ::setsid();
      ::prctl(PR_SET_PDEATHSIG, SIGTERM);
      if (::getppid() != parent) ::_exit(1);
      ::fcntl(ready_writer.get(), F_SETFD, 0);
      if (keep_open >= 0) ::fcntl(keep_open, F_SETFD, 0);
      ::dup2(log_.get(), STDOUT_FILENO);
      ::dup2(log_.get(), STDERR_FILENO);
    });
  }

  // Returns the number of a signal that came first, if one did.
  std::optional<int> WaitUntilReady() {
    std::array<pollfd, 2> fds = {{{ready_.get(), POLLIN}, {signals_.fd(), POLLIN}}};
    constexpr int kTimeoutMs = kLongestStart / std::chrono::milliseconds(1);
    while (::poll(fds.data(), fds.size(), kTimeoutMs) != 0) {
      if (fds[0].revents != 0) {
        char newline = 0;
        if (::read(ready_.get(), &newline, 1) == 1) return std::nullopt;
        Stop();
        throw Failure(Code::kUnavailable, "the daemon did not start, so the command was not run");
      }
      const auto signal = signals_.Next(Duration::zero());
      if (signal && signal->ssi_signo != SIGCHLD) return signal->ssi_signo;
    }
    ShowLog();
    throw Failure(Code::kTimeout, "the daemon did not start in ", FormatDuration(kLongestStart));
  }

  // Shows the daemon's log, once, if it has failed.
  void ReportFailure() {
    const int status = process_->Status().value_or(0);
    if (status == 0 || std::exchange(reported_, true)) return;
    std::cerr << "commpoolctl: the daemon ended with status " << status << ". Its log:\n";
    ShowLog();
  }

  // If the daemon does not end in time, the destructor kills it.
  void Stop() {
    process_->Stop(signals_);
    ReportFailure();
  }

 private:
  void ShowLog() const { std::cerr << ReadFile(Cat("/proc/self/fd/", log_.get())).value_or(""); }

  const Signals& signals_;
  Fd log_;
  Fd ready_;
  std::optional<Child> process_;
  bool reported_ = false;
};

// The terminal sends its keys' signals to the whole process group. Passing one on would make it
// two, and many programs take a second Ctrl-C as the order to skip their clean-up.
bool CameFromKeyboard(const signalfd_siginfo& signal) {
  return signal.ssi_code == SI_KERNEL &&
         (signal.ssi_signo == SIGINT || signal.ssi_signo == SIGQUIT);
}

// Before the command runs, so that a mistyped path does not lose the timeline of a whole run.
void CheckTimeline(const Options& options) {
  if (!options.timeline.empty() && !std::ofstream(options.timeline, std::ios::app)) {
    throw ErrnoFailure(errno, "cannot write ", options.timeline);
  }
}

// Standard output is the command's.
void SayWhere(const Options& options, const std::string& dir) {
  if (options.json) {
    std::cerr << JsonLine({{"dir", dir}});
  } else {
    Complain(Cat("to see who has the GPU: commpoolctl --dir ", dir, " status"));
  }
}

// Returns the command's exit status. `prepare` is as in Child.
int RunCommand(const Options& options, const Signals& signals, const std::string& dir,
               const std::vector<std::string>& command, const std::function<void()>& prepare,
               const std::function<void()>& when_a_child_ends) {
  Child child(signals, command, [&] {
    ::setenv("COMMPOOL_DIR", dir.c_str(), 1);
    if (!options.automatic.empty()) ::setenv("COMMPOOL_AUTO", options.automatic.c_str(), 1);
    prepare();
  });
  while (!child.Status()) {
    const std::optional<signalfd_siginfo> signal = signals.Next();
    if (!signal) continue;
    if (signal->ssi_signo == SIGCHLD) {
      when_a_child_ends();
    } else if (!CameFromKeyboard(*signal)) {
      child.Signal(static_cast<int>(signal->ssi_signo));
    }
  }
  if (!options.timeline.empty()) {
    try {
      ShowHistory({.dir = dir, .timeline = options.timeline});
    } catch (const Failure& failure) {
      Complain(failure.what());  // The exit status stays the command's.
    }
  }
  return *child.Status();
}

}  // namespace

int RunWithDaemon(const Options& options, const std::vector<std::string>& daemon_flags,
                  const std::vector<std::string>& command) {
  CheckTimeline(options);
  const Signals signals;
  std::optional<TemporaryDir> temporary;
  const std::string path =
      options.dir.empty() ? temporary.emplace(signals).path() : fs::absolute(options.dir).native();

  PrivateDaemon daemon(signals, path, temporary ? temporary->in_use() : -1, daemon_flags);
  if (const std::optional<int> signal = daemon.WaitUntilReady()) return 128 + *signal;
  SayWhere(options, path);
  const int status =
      RunCommand(options, signals, path, command, [] {}, [&] { daemon.ReportFailure(); });
  daemon.Stop();
  return status;
}

int RunInTurns(const Options& options, const std::vector<std::string>& daemon_flags,
               const std::vector<std::string>& command) {
  CheckTimeline(options);
  const auto settings = TurnSettings(command, options.priority);
  const Signals signals;
  const SharedDaemon daemon(signals, options.dir, daemon_flags);
  SayWhere(options, daemon.dir());
  if (!daemon.is_new() && !daemon_flags.empty())
    Complain("that daemon was already running, so it keeps its own settings.");

  const TemporaryDir meeting_place(signals);  // For the ranks.
  const auto prepare = [&] {
    for (const auto& [name, value] : settings) ::setenv(name.c_str(), value.c_str(), 1);
    ::setenv("COMMPOOL_TURNS", meeting_place.path().c_str(), 1);
    // The command still needs both if this process is killed.
    for (const int fd : {daemon.in_use(), meeting_place.in_use()}) ::fcntl(fd, F_SETFD, 0);
  };
  const int status = RunCommand(options, signals, daemon.dir(), command, prepare, [] {});
  if (status == 0 && !fs::exists(fs::path(meeting_place.path()) / "used"))
    Complain("the command took no turns, since it used no GPU memory from PyTorch's allocator.");
  return status;
}

}  // namespace commpool::daemon::ctl
