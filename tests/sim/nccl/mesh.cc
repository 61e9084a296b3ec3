#include "tests/sim/nccl/mesh.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>

#include "common/packet_socket.h"

namespace commpool::sim {
namespace {

int OnAddress(decltype(&::connect) call, const Fd& socket, const std::string& name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  Cat(name, '/', rank).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

void Post(const Fd& socket, const Message& message, int fd = -1) {
  const std::string_view packet(reinterpret_cast<const char*>(&message), sizeof message);
  while (socket && SendPacket(socket.get(), packet, fd) == Io::kWouldBlock) {
    pollfd writable{.fd = socket.get(), .events = POLLOUT};
    if (::poll(&writable, 1, 10'000) == 0)
      throw Failure(Code::kInternal, "a peer's socket is full");
  }
}

Io Take(const Fd& socket, Message& message, Fd& attached) {
  Packet packet;
  const Io io =
      ReceivePacket(socket.get(), {reinterpret_cast<char*>(&message), sizeof message}, packet);
  attached = std::move(packet.fd);
  return io;
}

Fd FileOf(std::span<const std::byte> bytes) {
  if (bytes.empty()) return {};
  Fd file(CheckErrno(::memfd_create("simulated-nccl", MFD_CLOEXEC), "memfd_create"));
  for (ssize_t done = 0; !bytes.empty(); bytes = bytes.subspan(done)) {
    done = CheckErrno(::write(file.get(), bytes.data(), bytes.size()), "write");
  }
  return file;
}

std::vector<std::byte> BytesOf(const Fd& file) {
  if (!file) return {};
  std::vector<std::byte> bytes(CheckErrno(::lseek(file.get(), 0, SEEK_END), "lseek"));
  for (off_t done = 0; done < std::ssize(bytes);) {
    done += CheckErrno(::pread(file.get(), &bytes[done], bytes.size() - done, done), "pread");
  }
  return bytes;
}

void File(Mesh::Peer& peer, const Message& message, Fd attached) {
  using enum Message::Kind;
  if (message.kind == kSplit) peer.splits.push_back(message);
  if (message.kind == kWindow) peer.windows.push_back(message);
  if (message.kind == kInput) peer.inputs.push_back({message, BytesOf(attached)});
  if (message.kind == kDone) ++peer.collectives_done;
  if (message.kind == kSend) peer.sends.push_back({message, BytesOf(attached)});
  if (message.kind == kReceive) ++peer.sends_awaited;
  if (message.kind == kGoodbye) peer.said_goodbye = true;
  if (message.kind == kUnmap) peer.mapped.erase(message.key);
  if (message.kind == kMap) peer.mapped[message.key] = MemoryFd(std::move(attached));
}

}  // namespace

Mesh::Mesh(std::string name, int rank, int size)
    : name_(std::move(name)), rank_(rank), listener_(NewPacketSocket()), peers_(size) {
  CheckErrno(OnAddress(::bind, listener_, name_, rank_), "cannot take rank ", rank_);
  CheckErrno(::listen(listener_.get(), size), "listen");
}

// Each rank calls those below it.
bool Mesh::Connect() {
  for (int rank = 0; rank < rank_; ++rank) {
    if (peers_[rank].socket) continue;
    if (Fd socket = NewPacketSocket(); OnAddress(::connect, socket, name_, rank) == 0) {
      Post(socket, {.kind = Message::Kind::kHello, .rank = rank_});
      peers_[rank].socket = std::move(socket);
    }
  }
  while (Fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    strangers_.push_back(std::move(socket));
  }
  for (Fd& socket : strangers_) {
    Message hello;
    Fd none;
    if (socket && Take(socket, hello, none) == Io::kDone) {
      peers_.at(hello.rank).socket = std::move(socket);
    }
  }
  const auto connected = [](const Peer& peer) { return static_cast<bool>(peer.socket); };
  return std::ranges::count_if(peers_, connected) == std::ssize(peers_) - 1;
}

void Mesh::Broadcast(const Message& message, std::span<const std::byte> bytes) {
  Fd file = FileOf(bytes);
  for (const Peer& peer : peers_) Post(peer.socket, message, file.get());
  File(peers_[rank_], message, std::move(file));
}

void Mesh::Send(int rank, const Message& message, std::span<const std::byte> bytes) {
  Fd file = FileOf(bytes);
  if (message.kind == Message::Kind::kSend) --peers_[rank].sends_awaited;
  Post(peers_[rank].socket, message, file.get());
  if (rank == rank_) File(peers_[rank], message, std::move(file));
}

void Mesh::Share(std::int64_t key, int fd) {
  for (const Peer& peer : peers_) Post(peer.socket, {.kind = Message::Kind::kMap, .key = key}, fd);
}

std::vector<Mesh::Peer>& Mesh::Receive() {
  for (Peer& peer : peers_) {
    // A peer that closes with mail unread makes one read fail, ahead of what it sent before.
    for (int closed = 0; peer.socket && !peer.gone;) {
      Message message;
      Fd attached;
      const Io io = Take(peer.socket, message, attached);
      if (io == Io::kWouldBlock) break;
      if (io == Io::kDone) File(peer, message, std::move(attached));
      if (io == Io::kClosed) peer.gone = ++closed == 2;
    }
  }
  return peers_;
}

}  // namespace commpool::sim
