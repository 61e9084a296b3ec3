// The daemon's directory.
#pragma once

#include <filesystem>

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

  // It outlasts the daemon.
  std::filesystem::path record() const { return control_socket_.parent_path() / "record"; }

  // Creates the session socket, open to every user. It is already listening when its name appears.
  Fd ListenForClients() const;

 private:
  std::filesystem::path client_socket_;
  std::filesystem::path control_socket_;
  Fd lock_;
};

}  // namespace commpool::daemon
