#include "client/src/share/pipe.h"

#include <poll.h>

#include <array>
#include <cstring>
#include <string>

#include "client/src/base/interrupt.h"

namespace commpool::client {

static_assert(sizeof(Signal) == 24 && std::has_unique_object_representations_v<Signal>);

std::pair<Pipe, Pipe> Pipe::NewPair() {
  std::array<PrivateFd, 2> ends = PrivateFd::Several(NewPacketSocketPair);
  return {Pipe(std::move(ends[0])), Pipe(std::move(ends[1]))};
}

void Pipe::Await(std::span<const Pipe* const> to_read, const Pipe* to_write) {
  std::vector<pollfd> fds;
  for (const Pipe* pipe : to_read) fds.push_back({.fd = pipe->fd(), .events = POLLIN});
  if (to_write != nullptr) fds.push_back({.fd = to_write->fd(), .events = POLLOUT});
  if (::poll(fds.data(), fds.size(), static_cast<int>(RunningTimeout::kSlice.count())) <= 0) {
    CheckInterrupt();
  }
  Closable::Check();
}

Io Pipe::Send(const Signal& signal, std::string_view note, int fd) const {
  std::string payload(reinterpret_cast<const char*>(&signal), sizeof signal);
  return SendPacket(socket_.get(), payload.append(note), fd);
}

Io Pipe::Receive(std::span<char> storage, Received& received) const {
  Packet packet;
  Io io = Io::kWouldBlock;
  received.fd = PrivateFd([&] {
    io = ReceivePacket(socket_.get(), storage, packet);
    return std::move(packet.fd);
  });
  if (io != Io::kDone) return io;
  if (packet.too_long || packet.payload.size() < sizeof(Signal)) return Io::kClosed;
  std::memcpy(&received.signal, packet.payload.data(), sizeof(Signal));
  received.note = packet.payload.substr(sizeof(Signal));
  return io;
}

}  // namespace commpool::client
