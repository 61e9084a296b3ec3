#include "common/packet_socket.h"

#include <cstring>

namespace commpool {
namespace {

// A msghdr for one payload and one fd.
struct Message {
  Message(const char* data, std::size_t size) : part{const_cast<char*>(data), size} {}
  Message(const Message&) = delete;

  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  // CMSG_LEN, not CMSG_SPACE: the padding would let a peer plant a second fd in this process.
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control,
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

Io Classify(int error, const char* what) {
  if (error == EAGAIN) return Io::kWouldBlock;
  if (error == EPIPE || error == ECONNRESET || error == ENOTCONN) return Io::kClosed;
  throw ErrnoFailure(error, what);
}

}  // namespace

Fd NewPacketSocket() {
  return Fd(CheckErrno(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                       "cannot create a socket"));
}

sockaddr_un SocketAddress(const std::filesystem::path& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.native().copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

int Connect(int socket, const std::filesystem::path& path) {
  const sockaddr_un to = SocketAddress(path);
  return ::connect(socket, reinterpret_cast<const sockaddr*>(&to), sizeof to) == 0 ? 0 : errno;
}

std::array<Fd, 2> NewPacketSocketPair() {
  std::array<int, 2> ends{};
  CheckErrno(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()),
             "cannot create a pair of sockets");
  return {Fd(ends[0]), Fd(ends[1])};
}

ucred PeerOf(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  CheckErrno(::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size),
             "cannot read SO_PEERCRED");
  return peer;
}

Io SendPacket(int socket, std::string_view payload, int fd) {
  Message message(payload.data(), payload.size());
  if (fd >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_len = CMSG_LEN(sizeof fd);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  } else {
    message.header.msg_controllen = 0;
  }
  if (::sendmsg(socket, &message.header, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return Io::kDone;
  return Classify(errno, "cannot send on the session socket");
}

Io ReceivePacket(int socket, std::span<char> storage, Packet& packet) {
  Message message(storage.data(), storage.size());
  const auto receive = [&] {
    return ::recvmsg(socket, &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  };
  ssize_t size = receive();
  // If the other end closed with packets unread, the kernel says so once, ahead of its last ones.
  if (size < 0 && errno == ECONNRESET) size = receive();
  if (size < 0) return Classify(errno, "cannot receive on the session socket");
  int fd = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof fd)) {
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  }
  Fd owned(fd);
  if (size == 0) return Io::kClosed;
  packet = {.payload = {storage.data(), static_cast<std::size_t>(size)},
            .fd = std::move(owned),
            .too_long = (message.header.msg_flags & MSG_TRUNC) != 0,
            .fd_lost = (message.header.msg_flags & MSG_CTRUNC) != 0};
  return Io::kDone;
}

}  // namespace commpool
