#include "daemon/base/runtime_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::daemon {
namespace {

namespace fs = std::filesystem;

// A directory that exists keeps its mode: an operator may have narrowed it.
void MakeDirectory(const fs::path& dir) {
  std::error_code error;
  const mode_t mask = ::umask(022);
  fs::create_directories(dir, error);
  ::umask(mask);
  if (error) {
    throw Failure(Code::kInvalidArgument, "cannot create the directory ", dir, ": ",
                  error.message(), ".")
        .WithAdvice("Choose another with --dir.");
  }
}

// The kernel drops the lock when the daemon dies. The file stays, since a daemon that is starting
// could otherwise lock one that has just lost its name.
Fd Lock(const fs::path& dir) {
  const fs::path path = dir / "lock";
  Fd lock(CheckErrno(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600),
                     "cannot open ", path));
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) throw ErrnoFailure(errno, "cannot lock ", path);
    int pid = 0;
    std::ifstream(path) >> pid;
    throw Failure(Code::kFailedPrecondition, "another commpoold",
                  pid > 0 ? Cat(" (pid ", pid, ")") : "", " is already running in ", dir, ".")
        .WithAdvice("Stop it, or choose another directory with --dir.");
  }
  const std::string pid = Cat(::getpid(), "\n");
  CheckErrno(::ftruncate(lock.get(), 0), "cannot write ", path);
  CheckErrno(::write(lock.get(), pid.data(), pid.size()), "cannot write ", path);
  return lock;
}

void RemoveStaleSocket(const fs::path& path) {
  const fs::file_status status = fs::symlink_status(path);
  if (!fs::exists(status)) return;
  if (!fs::is_socket(status)) {
    throw Failure(Code::kFailedPrecondition, path, " exists and is not a socket.")
        .WithAdvice("Move it away.");
  }
  CheckErrno(::unlink(path.c_str()), "cannot remove ", path);
}

Fd ListenToAll(Fd listener, const fs::path& path) {
  // No longer than the real name, whose length has been checked.
  const fs::path staging = path.parent_path() / ".starting";
  RemoveStaleSocket(staging);
  const sockaddr_un address = SocketAddress(staging);
  CheckErrno(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
             "cannot bind ", staging);
  CheckErrno(::chmod(staging.c_str(), 0666), "cannot set the mode of ", staging);
  CheckErrno(::listen(listener.get(), SOMAXCONN), "cannot listen on ", staging);
  CheckErrno(::rename(staging.c_str(), path.c_str()), "cannot create ", path);
  return listener;
}

}  // namespace

RuntimeDir::RuntimeDir(const fs::path& dir)
    : client_socket_(ClientSocketPath(dir)),
      control_socket_(ControlSocketPath(dir)),
      status_socket_(StatusSocketPath(dir)) {
  Repair();
  RemoveStaleSocket(client_socket_);
  RemoveStaleSocket(control_socket_);
  RemoveStaleSocket(status_socket_);
}

RuntimeDir::~RuntimeDir() {
  if (!HasLock()) return;  // They may be another daemon's.
  ::unlink(client_socket_.c_str());
  ::unlink(control_socket_.c_str());
  ::unlink(status_socket_.c_str());
}

bool RuntimeDir::HasLock() const {
  struct stat held{};
  struct stat named{};
  if (!lock_) return false;
  // Only a definite answer counts as a loss.
  if (::fstat(lock_.get(), &held) != 0) return true;
  if (::lstat((dir() / "lock").c_str(), &named) != 0) return errno != ENOENT && errno != ENOTDIR;
  return held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

bool RuntimeDir::IsWhole() const {
  const auto is_gone = [](const fs::path& path) {
    return ::access(path.c_str(), F_OK) != 0 && errno == ENOENT;
  };
  const fs::path needed[] = {client_socket_, control_socket_, status_socket_, record(),
                             exec_locks()};
  return HasLock() && std::ranges::none_of(needed, is_gone);
}

void RuntimeDir::Repair() {
  MakeDirectory(client_socket_.parent_path());
  if (!HasLock()) lock_ = Lock(dir());
  const Fd file(CheckErrno(::open(exec_locks().c_str(), O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0444),
                           "cannot create ", exec_locks()));
  CheckErrno(::fchmod(file.get(), 0444), "cannot set the mode of ", exec_locks());
}

Fd RuntimeDir::ListenForClients() const { return ListenToAll(NewPacketSocket(), client_socket_); }

Fd RuntimeDir::ListenForReaders() const {
  Fd listener(CheckErrno(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                         "cannot create a socket"));
  return ListenToAll(std::move(listener), status_socket_);
}

}  // namespace commpool::daemon
