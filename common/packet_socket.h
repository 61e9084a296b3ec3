// The transport of the session protocol: packets on a Unix socket, each with at most one fd.
// Nothing here blocks or raises SIGPIPE; callers poll.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

#include "common/posix.h"

namespace commpool {

// The version of session.proto. It rises whenever a client comes to need something new of a daemon.
inline constexpr std::uint32_t kProtocolVersion = 2;
inline constexpr std::size_t kMaxPacketBytes = 64 << 10;
// The longest name of a group, job, communicator or lease.
inline constexpr std::size_t kMaxLabelBytes = 256;

// A non-blocking, close-on-exec SOCK_SEQPACKET socket.
Fd NewPacketSocket();

// REQUIRES: `path` came from paths.h, which checks its length.
sockaddr_un SocketAddress(const std::filesystem::path& path);

// Returns 0, or the errno.
int Connect(int socket, const std::filesystem::path& path);

// Two connected, close-on-exec SOCK_SEQPACKET sockets.
std::array<Fd, 2> NewPacketSocketPair();

// The process that made the other end.
ucred PeerOf(int socket);

enum class Io { kDone, kWouldBlock, kClosed };

// Sends `payload`, which is not empty, with a copy of `fd` unless that is -1.
Io SendPacket(int socket, std::string_view payload, int fd = -1);

struct Packet {
  std::string_view payload;  // Points into the caller's storage.
  Fd fd;
  bool too_long = false;  // The payload did not fit, and is cut short.
  bool fd_lost = false;   // An fd was sent that could not be taken: this process has too many.
};

// Receives one packet into `storage`. `packet` is set only for kDone. The packets that came before
// a close are all received first.
Io ReceivePacket(int socket, std::span<char> storage, Packet& packet);

}  // namespace commpool
