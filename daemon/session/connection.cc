#include "daemon/session/connection.h"

#include <utility>

#include "daemon/log.h"

namespace commpool::daemon {

Connection::Connection(Shared& shared, Fd socket, Task on_end)
    : shared_(shared), on_end_(std::move(on_end)), socket_(std::move(socket)) {
  watch_.emplace(shared_.loop, socket_.get(), [this] { OnReady(); });
}

// One request at a time, so that a busy client cannot keep the loop from the others.
void Connection::OnReady() {
  bool open = true;
  try {
    if (!peer_) Identify();
    if (outbox_.empty() && unsent_.empty()) {
      open = ReadOne();
    } else {
      Flush();
    }
  } catch (const Failure& failure) {
    // Probes connect and exit all the time.
    Log(failure.code() == Code::kNotFound ? Level::kDebug : Level::kWarning,
        "dropping a connection: ", failure.what());
    open = false;
  }
  if (!open) OnDisconnect();
}

void Connection::Identify() {
  peer_.emplace(shared_.loop, socket_.get(), [this] { OnDeath(); });
  calls_.emplace(shared_.engine, shared_.daemon_id, peer_->pid(), peer_->tenant(),
                 [this](v1::SessionReply reply) { Send(std::move(reply)); });
}

bool Connection::ReadOne() {
  Packet packet;
  Io io = ReceivePacket(socket_.get(), shared_.buffer, packet);
  // If the client closed with replies unread, the kernel says so once, ahead of its last requests.
  // One of those may be its goodbye.
  if (io == Io::kClosed) io = ReceivePacket(socket_.get(), shared_.buffer, packet);
  if (io == Io::kDone) {
    calls_->Handle(packet);
    shared_.engine.slabs().Discard(std::move(packet.fd));
  }
  return io != Io::kClosed;
}

// This runs inside the engine's callbacks, so whatever changes the ledger is left to Flush().
void Connection::Send(v1::SessionReply reply) {
  if (!socket_) {
    if (reply.has_grant()) unsent_.push_back(LeaseId{reply.grant().lease_id()});
    return;
  }
  if (!outbox_.empty() || !TrySend(reply)) outbox_.push_back(std::move(reply));
  if (!outbox_.empty() || !unsent_.empty()) watch_->WaitFor(Watch::For::kWriting);
}

bool Connection::TrySend(v1::SessionReply& reply) {
  const bool is_grant = reply.has_grant();
  const LeaseId lease{reply.grant().lease_id()};
  try {
    // Looked up now, since the lease may have ended while the reply was in the outbox.
    const int fd =
        is_grant ? shared_.engine.slabs().Find(shared_.engine.ledger().FindLease(lease).slab) : -1;
    const Io io = SendPacket(socket_.get(), reply.SerializeAsString(), fd);
    if (io == Io::kClosed && is_grant) unsent_.push_back(lease);
    return io != Io::kWouldBlock;
  } catch (const Failure& failure) {
    Log(Level::kWarning, "cannot answer pid ", peer_->pid(), ": ", failure.what());
    if (!is_grant) return true;
    // The kernel limits the fds in flight, so a reply without one may still get through.
    unsent_.push_back(lease);
    reply = ErrorReply(reply.id(), failure);
    return TrySend(reply);
  }
}

void Connection::Flush() {
  while (!outbox_.empty() && TrySend(outbox_.front())) outbox_.pop_front();
  TakeBackUnsent();
  if (outbox_.empty()) watch_->WaitFor(Watch::For::kReading);
}

void Connection::TakeBackUnsent() {
  while (!unsent_.empty()) {
    for (const LeaseId lease : std::exchange(unsent_, {})) calls_->TakeBack(lease);
  }
}

void Connection::CloseSocket() {
  watch_.reset();
  // Unread requests may have fds attached.
  shared_.engine.slabs().Discard(std::move(socket_));
  for (v1::SessionReply& reply : std::exchange(outbox_, {})) Send(std::move(reply));
}

void Connection::OnDisconnect() {
  CloseSocket();
  if (calls_) {
    TakeBackUnsent();
    if (calls_->Disconnected()) {
      TakeBackUnsent();  // Bringing the ledger up to date may have granted one more.
      if (peer_->watched()) return;
      Log(Level::kWarning, "a client's process cannot be seen from here, so the closing of its ",
          "socket counts as its death. Run the daemon in the host's PID namespace.");
      calls_->Died();
    }
  }
  std::exchange(on_end_, nullptr)();
}

void Connection::OnDeath() {
  CloseSocket();
  calls_->Died();
  std::exchange(on_end_, nullptr)();
}

}  // namespace commpool::daemon
