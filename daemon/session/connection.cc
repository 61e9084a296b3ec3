#include "daemon/session/connection.h"

#include <sys/socket.h>

#include <utility>

#include "daemon/base/log.h"

namespace commpool::daemon {

Connection::Connection(Shared& shared, Fd socket, Task on_session, Task on_end)
    : shared_(shared),
      on_session_(std::move(on_session)),
      on_end_(std::move(on_end)),
      socket_(std::move(socket)) {
  watch_.emplace(shared_.loop, socket_.get(), [this] { OnReady(); });
}

Connection::~Connection() { CloseSocket(); }

// One request at a time, so that a busy client cannot keep the loop from the others.
void Connection::OnReady() {
  bool open = true;
  try {
    if (!calls_) {
      calls_.emplace(
          shared_.engine, shared_.registry, Peer::Of(socket_.get()),
          [this](Outgoing message) { Send(std::move(message)); }, on_end_);
    }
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
  if (open && on_session_ && calls_->has_session()) std::exchange(on_session_, nullptr)();
  // Nothing counts a connection whose session has ended, so it must not stay.
  if (open && !(calls_->ended() && outbox_.empty())) return;
  CloseSocket();
  if (calls_) {
    TakeBackUnsent();
    calls_->Disconnected();
    TakeBackUnsent();  // Bringing the ledger up to date may have granted one more.
  }
  const Task end = on_end_;
  end();
}

bool Connection::ReadOne() {
  Packet packet;
  const Io io = ReceivePacket(socket_.get(), shared_.buffer, packet);
  if (io == Io::kDone) {
    calls_->Handle(packet);
    shared_.engine.slabs().Discard(std::move(packet.fd));
    if (calls_->ended()) outbox_.clear();  // A client that does not read needs no last word.
  }
  return io != Io::kClosed;
}

// This runs inside the engine's callbacks, so whatever changes the ledger is left to Flush().
void Connection::Send(Outgoing message) {
  if (!socket_) {
    if (message.reply.has_grant()) unsent_.push_back(message.lease);
    return;
  }
  if (!outbox_.empty() || !TrySend(message)) outbox_.push_back(std::move(message));
  if (outbox_.empty() && unsent_.empty()) return;
  // After a shutdown the client reconnects, and counts its holds again.
  if (!Quietly([&] { watch_->WaitFor(Watch::For::kWriting); }))
    ::shutdown(socket_.get(), SHUT_RDWR);
}

bool Connection::TrySend(Outgoing& message) {
  const bool is_grant = message.reply.has_grant();
  try {
    Fd copy;
    const int fd = message.FindFd(shared_.engine, copy);
    const Io io = SendPacket(socket_.get(), message.reply.SerializeAsString(), fd);
    if (io == Io::kClosed && is_grant) unsent_.push_back(message.lease);
    return io != Io::kWouldBlock;
  } catch (const Failure& failure) {
    if (is_grant) unsent_.push_back(message.lease);
    if (failure.code() != Code::kNotFound) {
      Log(Level::kWarning, "cannot answer a client: ", failure.what());
    }
    if (message.attachment == Outgoing::Attachment::kNone) {
      ::shutdown(socket_.get(), SHUT_RDWR);  // Otherwise it would wait for the answer in vain.
      return true;
    }
    // The kernel limits the fds in flight, so a reply without one may still get through.
    message = {ErrorReply(message.reply.id(), failure)};
    return TrySend(message);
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
  for (Outgoing& message : std::exchange(outbox_, {})) Send(std::move(message));
}

}  // namespace commpool::daemon
