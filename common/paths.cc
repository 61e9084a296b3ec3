#include "common/paths.h"

#include <sys/un.h>

#include "common/posix.h"

namespace commpool {
namespace {

std::filesystem::path SocketPath(const std::filesystem::path& dir, const char* name) {
  constexpr std::size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
  std::filesystem::path path = std::filesystem::absolute(dir / name);
  if (path.native().size() > kLongest) {
    throw Failure(Code::kInvalidArgument, "the socket path ", path, " is too long: it has ",
                  path.native().size(), " bytes and the system allows ", kLongest,
                  ". Use a shorter directory.");
  }
  return path;
}

}  // namespace

std::filesystem::path DefaultDir() {
  const std::string dir = Environment("COMMPOOL_DIR");
  return dir.empty() ? "/run/commpool" : dir;
}

std::filesystem::path ControlSocketPath(const std::filesystem::path& dir) {
  return SocketPath(dir, "control.sock");
}

std::filesystem::path StatusSocketPath(const std::filesystem::path& dir) {
  return SocketPath(dir, "status.sock");
}

std::filesystem::path ClientSocketPath(const std::filesystem::path& dir) {
  return SocketPath(dir, "public/client.sock");
}

}  // namespace commpool
