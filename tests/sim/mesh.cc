#include "tests/sim/mesh.h"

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

void Send(const Fd& socket, const Message& message, int fd = -1) {
  // A rank runs at most one collective ahead of another, so a socket never fills.
  if (SendPacket(socket.get(), {reinterpret_cast<const char*>(&message), sizeof message}, fd) ==
      Io::kWouldBlock) {
    throw Failure(Code::kInternal, "a peer's socket is full");
  }
}

Io Take(const Fd& socket, Message& message, std::vector<std::byte>& bytes) {
  Packet packet;
  const Io io =
      ReceivePacket(socket.get(), {reinterpret_cast<char*>(&message), sizeof message}, packet);
  if (io == Io::kDone && packet.fd) {
    bytes.resize(CheckErrno(::lseek(packet.fd.get(), 0, SEEK_END), "lseek"));
    CheckErrno(::pread(packet.fd.get(), bytes.data(), bytes.size(), 0), "pread");
  }
  return io;
}

void File(Mesh::Peer& peer, const Message& message, std::vector<std::byte> bytes) {
  if (message.kind == Message::Kind::kWindow) peer.windows.push_back(message);
  if (message.kind == Message::Kind::kInput) peer.inputs.push_back({message, std::move(bytes)});
  if (message.kind == Message::Kind::kDone) ++peer.collectives_done;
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
      Send(socket, {.kind = Message::Kind::kHello, .rank = rank_});
      peers_[rank].socket = std::move(socket);
    }
  }
  while (Fd socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    strangers_.push_back(std::move(socket));
  }
  for (Fd& socket : strangers_) {
    Message hello;
    std::vector<std::byte> none;
    if (socket && Take(socket, hello, none) == Io::kDone) {
      peers_.at(hello.rank).socket = std::move(socket);
    }
  }
  const auto connected = [](const Peer& peer) { return static_cast<bool>(peer.socket); };
  return std::ranges::count_if(peers_, connected) == std::ssize(peers_) - 1;
}

void Mesh::Broadcast(const Message& message, std::span<const std::byte> bytes) {
  Fd file;
  if (!bytes.empty()) {
    file = Fd(CheckErrno(::memfd_create("simulated-nccl", MFD_CLOEXEC), "memfd_create"));
    CheckErrno(::pwrite(file.get(), bytes.data(), bytes.size(), 0), "pwrite");
  }
  for (const Peer& peer : peers_) {
    if (peer.socket) Send(peer.socket, message, file.get());
  }
  File(peers_[rank_], message, {bytes.begin(), bytes.end()});
}

std::vector<Mesh::Peer>& Mesh::Receive() {
  for (Peer& peer : peers_) {
    // A peer that closes with mail unread makes one read fail, ahead of what it sent before.
    for (int closed = 0; peer.socket && !peer.gone;) {
      Message message;
      std::vector<std::byte> bytes;
      const Io io = Take(peer.socket, message, bytes);
      if (io == Io::kWouldBlock) break;
      if (io == Io::kDone) File(peer, message, std::move(bytes));
      if (io == Io::kClosed) peer.gone = ++closed == 2;
    }
  }
  return peers_;
}

}  // namespace commpool::sim
