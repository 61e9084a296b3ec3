#include "daemon/ctl/public_status.h"

#include <sys/socket.h>

#include <array>

#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::daemon::ctl {

std::optional<v1::Status> ReadPublicStatus(const std::filesystem::path& dir, Duration timeout) {
  const std::filesystem::path path = StatusSocketPath(dir);
  const bool shut_out = ::access(ControlSocketPath(dir).c_str(), W_OK) != 0 && errno == EACCES;
  if (!shut_out || ::access(path.c_str(), W_OK) != 0) return std::nullopt;

  const Fd socket(
      CheckErrno(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket"));
  const timeval wait{.tv_sec = std::chrono::ceil<std::chrono::seconds>(timeout).count()};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    CheckErrno(::setsockopt(socket.get(), SOL_SOCKET, option, &wait, sizeof wait), "cannot wait");
  const auto failure = [&] {
    if (errno == EAGAIN) {
      return Failure(Code::kTimeout, "the daemon at ", path.native(), " did not answer in ",
                     FormatDuration(timeout), ". It may be stopped or hung.");
    }
    return Failure(Code::kUnavailable, "no daemon is listening at ", path.native(),
                   ". Start commpoold, or name its directory with --dir or COMMPOOL_DIR.");
  };
  if (Connect(socket.get(), path) != 0) throw failure();

  std::string bytes;
  std::array<char, 1 << 16> piece{};
  while (const ssize_t size = ::read(socket.get(), piece.data(), piece.size())) {
    if (size < 0 && errno != EINTR) throw failure();
    if (size > 0) bytes.append(piece.data(), size);
  }
  v1::Status status;
  if (!status.ParseFromString(bytes) || !status.has_daemon())
    throw Failure(Code::kUnavailable, "the daemon at ", path.native(), " hung up. Try again.");
  return status;
}

}  // namespace commpool::daemon::ctl
