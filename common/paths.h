// Where a daemon's sockets are.
#pragma once

#include <filesystem>

namespace commpool {

// $COMMPOOL_DIR, or /run/commpool if that is unset or empty.
std::filesystem::path DefaultDir();

// Each returns an absolute path, or throws kInvalidArgument if it is too long for a socket.
std::filesystem::path ControlSocketPath(const std::filesystem::path& dir);
std::filesystem::path StatusSocketPath(const std::filesystem::path& dir);
std::filesystem::path ClientSocketPath(const std::filesystem::path& dir);

// The file beside the client socket on which each session holds a lock. See Hello.exec_lock.
inline std::filesystem::path ExecLocksPath(const std::filesystem::path& client_socket) {
  return client_socket.parent_path() / "exec.lock";
}

}  // namespace commpool
