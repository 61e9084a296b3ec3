#include "daemon/runtime_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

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
                  error.message(), ". Choose another with --dir.");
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
                  pid > 0 ? Cat(" (pid ", pid, ")") : "", " is already running in ", dir,
                  ". Stop it, or choose another directory with --dir.");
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
    throw Failure(Code::kFailedPrecondition, path, " exists and is not a socket. Move it away.");
  }
  CheckErrno(::unlink(path.c_str()), "cannot remove ", path);
}

}  // namespace

RuntimeDir::RuntimeDir(const fs::path& dir)
    : client_socket_(ClientSocketPath(dir)), control_socket_(ControlSocketPath(dir)) {
  MakeDirectory(client_socket_.parent_path());
  lock_ = Lock(dir);
  RemoveStaleSocket(client_socket_);
  RemoveStaleSocket(control_socket_);
}

RuntimeDir::~RuntimeDir() {
  ::unlink(client_socket_.c_str());
  ::unlink(control_socket_.c_str());
}

Fd RuntimeDir::ListenForClients() const {
  // No longer than the real name, whose length has been checked.
  const fs::path staging = client_socket_.parent_path() / ".starting";
  RemoveStaleSocket(staging);
  Fd listener = NewPacketSocket();
  const sockaddr_un address = SocketAddress(staging);
  CheckErrno(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
             "cannot bind ", staging);
  CheckErrno(::chmod(staging.c_str(), 0666), "cannot set the mode of ", staging);
  CheckErrno(::listen(listener.get(), SOMAXCONN), "cannot listen on ", staging);
  CheckErrno(::rename(staging.c_str(), client_socket_.c_str()), "cannot create ", client_socket_);
  return listener;
}

}  // namespace commpool::daemon
