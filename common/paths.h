// Where a daemon's sockets are.
#pragma once

#include <filesystem>

namespace commpool {

// $COMMPOOL_DIR, or /run/commpool if that is unset or empty.
std::filesystem::path DefaultDir();

// Both return an absolute path, or throw kInvalidArgument if it is too long for a socket.
std::filesystem::path ControlSocketPath(const std::filesystem::path& dir);
std::filesystem::path ClientSocketPath(const std::filesystem::path& dir);

}  // namespace commpool
