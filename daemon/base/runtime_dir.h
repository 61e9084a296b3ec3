// The daemon's directory.
#pragma once

#include <filesystem>

#include "common/paths.h"
#include "common/posix.h"

namespace commpool::daemon {

// Makes the directory this daemon's alone, and clears it of sockets at both ends of its life. It
// never removes public/: containers have that mounted, and would not see a new one.
class RuntimeDir {
 public:
  // Creates the directory if need be. Throws kFailedPrecondition if another daemon has it.
  explicit RuntimeDir(const std::filesystem::path& dir);
  RuntimeDir(const RuntimeDir&) = delete;
  ~RuntimeDir();

  const std::filesystem::path& control_socket() const { return control_socket_; }

  // Both outlast the daemon.
  std::filesystem::path record() const { return dir() / "record"; }
  std::filesystem::path exec_locks() const { return ExecLocksPath(client_socket_); }

  // False once the lock file has been removed, after which another daemon can start here.
  bool HasLock() const;

  // Whether the lock and every file that a running daemon needs are still there.
  bool IsWhole() const;

  // Makes the directory and takes its lock again, if they have gone. Throws as the constructor
  // does. The caller makes the sockets and the record again.
  void Repair();

  // Creates the session socket, open to every user. It is already listening when its name appears.
  Fd ListenForClients() const;
  // The same for the status socket. It is not in public/, so containers do not see it.
  Fd ListenForReaders() const;

 private:
  std::filesystem::path dir() const { return control_socket_.parent_path(); }

  std::filesystem::path client_socket_;
  std::filesystem::path control_socket_;
  std::filesystem::path status_socket_;
  Fd lock_;
};

}  // namespace commpool::daemon
