#include "daemon/ctl/shared_daemon.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <thread>

#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::daemon::ctl {
namespace {

constexpr std::chrono::milliseconds kKeeperPeriod(50);

bool IsServed(const std::filesystem::path& dir) {
  const int error = Connect(NewPacketSocket().get(), ClientSocketPath(dir));
  return error == 0 || error == EAGAIN;
}

Fd OpenIn(const std::filesystem::path& dir, const char* name, int flags = 0) {
  return Fd(CheckErrno(::open((dir / name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC | flags, 0600),
                       "cannot open ", dir / name));
}

bool IsDirNamed() { return !Environment("COMMPOOL_DIR").empty(); }

// Not in $TMPDIR, which a scheduler makes different for each job.
std::filesystem::path UsersDir() { return Cat("/tmp/commpool-turns-", ::geteuid()); }

// Its name can be foreseen, so another user may have got there first.
bool IsOwnDirectory(const std::filesystem::path& dir) {
  struct stat status{};
  return ::lstat(dir.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid() && (status.st_mode & 022) == 0;
}

void MakeOwnDirectory(const std::filesystem::path& dir) {
  if (::mkdir(dir.c_str(), 0700) != 0 && errno != EEXIST)
    throw ErrnoFailure(errno, "cannot create ", dir);
  if (!IsOwnDirectory(dir)) {
    throw Failure(Code::kPermissionDenied, "no daemon of the node serves ", dir,
                  ", and it is not a directory that only you can write to.")
        .WithAdvice("Start that daemon, or choose another directory with --dir.");
  }
}

// Leaves this process no tie to the command's terminal, pipes or locks.
void Detach(const std::filesystem::path& dir, const Signals& signals, int keep) {
  ::setsid();
  const int log = OpenIn(dir, "log", O_TRUNC | O_APPEND).Release();
  ::dup2(::open("/dev/null", O_RDONLY), STDIN_FILENO);
  ::dup2(log, STDOUT_FILENO);
  ::dup2(log, STDERR_FILENO);
  std::vector<int> fds;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    fds.push_back(std::stoi(entry.path().filename()));
  for (const int fd : fds) {
    if (fd > STDERR_FILENO && fd != keep && fd != signals.fd()) ::close(fd);
  }
  ::unsetenv("CUDA_VISIBLE_DEVICES");  // The next command may use other GPUs.
}

void Keep(const std::filesystem::path& dir, const Signals& signals, Fd keeper,
          const std::vector<std::string>& flags) {
  Detach(dir, signals, keeper.get());
  std::vector<std::string> arguments = {DaemonProgram(), "--dir", dir};
  const auto given = [&](const char* flag) { return std::ranges::count(flags, flag) > 0; };
  if (!given("--config") && !given("--gpu-limit"))
    arguments.insert(arguments.end(), {"--gpu-limit", "100%"});
  arguments.insert(arguments.end(), flags.begin(), flags.end());

  const Fd users = OpenIn(dir, "users");
  std::optional<Child> daemon;
  for (bool has_served = false; ::flock(users.get(), LOCK_EX | LOCK_NB) != 0;) {
    if (!daemon || daemon->Status()) {
      if (daemon && !has_served) break;
      if (daemon) std::this_thread::sleep_for(10 * kKeeperPeriod);
      daemon.emplace(signals, arguments, [] { ::prctl(PR_SET_PDEATHSIG, SIGTERM); });
    }
    has_served = has_served || IsServed(dir);
    const auto signal = signals.Next(kKeeperPeriod);
    if (signal && signal->ssi_signo == SIGTERM) break;
  }
  if (daemon) daemon->Stop(signals);
  daemon.reset();
  keeper = Fd();  // Before `users`, which the next command may be waiting for.
}

}  // namespace

std::filesystem::path FindDaemon() {
  const bool only_users = !IsDirNamed() && IsOwnDirectory(UsersDir()) && !IsServed(DefaultDir()) &&
                          IsServed(UsersDir());
  return only_users ? UsersDir() : DefaultDir();
}

SharedDaemon::SharedDaemon(const Signals& signals, const std::string& dir,
                           const std::vector<std::string>& flags)
    : dir_(std::filesystem::absolute(dir.empty() ? DefaultDir() : std::filesystem::path(dir))) {
  if (::access((dir_ / "users").c_str(), F_OK) != 0 && IsServed(dir_)) return;
  if (dir.empty() && !IsDirNamed()) dir_ = UsersDir();
  MakeOwnDirectory(dir_);
  in_use_ = OpenIn(dir_, "users");
  CheckErrno(::flock(in_use_.get(), LOCK_SH), "cannot lock ", dir_ / "users");

  for (auto left = kLongestStart / kKeeperPeriod; !IsServed(dir_); --left) {
    Fd keeper = OpenIn(dir_, "keeper");
    const bool unkept = ::flock(keeper.get(), LOCK_EX | LOCK_NB) == 0;
    if (left == 0 || (unkept && is_new_)) {
      std::cerr << Cat(std::ifstream(dir_ / "log").rdbuf());
      throw Failure(Code::kUnavailable, "the daemon did not start, so the command was not run");
    }
    is_new_ = is_new_ || unkept;
    if (unkept && CheckErrno(::fork(), "cannot start the daemon") == 0) {
      try {
        Keep(dir_, signals, std::move(keeper), flags);
      } catch (const std::exception& error) {
        std::cerr << "commpoolctl: " << error.what() << "\n";
      }
      ::_exit(0);
    }
    keeper = Fd();
    const auto signal = signals.Next(kKeeperPeriod);
    if (signal && signal->ssi_signo != SIGCHLD)
      throw Failure(Code::kUnavailable, "stopped by a signal, so the command was not run");
  }
}

}  // namespace commpool::daemon::ctl
