#include "daemon/session/session_server.h"

namespace commpool::daemon {
namespace {

constexpr int kMaxStrangers = 1024;
constexpr int kLeastBacklog = 32;

}  // namespace

void SessionServer::Replace(Fd listener) {
  Peer::Prepare(listener.get());
  acceptor_.emplace(
      shared_.loop, std::move(listener), [this](Fd socket) { Accept(std::move(socket)); },
      [this] { return IsReady(); });
}

// Other threads close the sockets, and a burst of clients must not outrun them.
bool SessionServer::IsReady() {
  SlabStore& slabs = shared_.engine.slabs();
  if (slabs.backlog() <= kLeastBacklog + shared_.engine.ledger().limits().fds / 16) return true;
  slabs.AfterBacklog([this] {
    if (acceptor_) acceptor_->Resume();
  });
  return false;
}

void SessionServer::Accept(Fd socket) {
  const uid_t uid = PeerOf(socket.get()).uid;
  const std::uint64_t id = ++last_connection_;
  connections_.try_emplace(
      id, shared_, std::move(socket), [this, uid, id] { NoStranger(uid, id); },
      [this, uid, id] { End(uid, id); });
  std::set<std::uint64_t>& strangers = strangers_[uid];
  strangers.insert(id);
  const int most = std::clamp(shared_.engine.ledger().limits().fds / 16, 1, kMaxStrangers);
  if (std::ssize(strangers) > most) End(uid, *strangers.begin());
}

void SessionServer::NoStranger(uid_t uid, std::uint64_t id) {
  const auto strangers = strangers_.find(uid);
  if (strangers == strangers_.end()) return;
  strangers->second.erase(id);
  if (strangers->second.empty()) strangers_.erase(strangers);
}

void SessionServer::End(uid_t uid, std::uint64_t id) {
  NoStranger(uid, id);
  connections_.erase(id);
}

}  // namespace commpool::daemon
