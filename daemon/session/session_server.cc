#include "daemon/session/session_server.h"

#include <sys/socket.h>

#include <map>
#include <set>
#include <unordered_map>

#include "daemon/base/log.h"
#include "daemon/session/connection.h"

namespace commpool::daemon {
namespace {

constexpr std::chrono::milliseconds kAcceptPause(250);
constexpr int kMaxStrangers = 1024;
constexpr int kLeastBacklog = 32;

}  // namespace

class SessionServer::Impl {
 public:
  Impl(EventLoop& loop, Engine& engine, SessionRegistry& registry, Fd listener)
      : shared_{loop, engine, registry}, resume_(loop, kAcceptPause, [this] { Listen(); }) {
    Replace(std::move(listener));
  }

  void Replace(Fd listener) {
    Peer::Prepare(listener.get());
    watch_.reset();
    listener_ = std::move(listener);
    Listen();
  }

 private:
  void Listen() {
    try {
      if (!watch_) watch_.emplace(shared_.loop, listener_.get(), [this] { Accept(); });
    } catch (const Failure& failure) {
      Log(Level::kWarning, failure.what());
    }
  }

  void Accept() {
    // Other threads close the sockets, and a burst of clients must not outrun them.
    SlabStore& slabs = shared_.engine.slabs();
    if (slabs.backlog() > kLeastBacklog + shared_.engine.ledger().limits().fds / 16) {
      watch_.reset();
      return slabs.AfterBacklog([this] { Listen(); });
    }
    try {
      const int socket = ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (socket < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
      Fd owned(CheckErrno(socket, "cannot accept a client"));
      const uid_t uid = Peer::UidOf(socket);
      const std::uint64_t id = ++last_connection_;
      connections_.try_emplace(
          id, shared_, std::move(owned), [this, uid, id] { NoStranger(uid, id); },
          [this, uid, id] { End(uid, id); });
      std::set<std::uint64_t>& strangers = strangers_[uid];
      strangers.insert(id);
      const int most = std::clamp(shared_.engine.ledger().limits().fds / 16, 1, kMaxStrangers);
      if (std::ssize(strangers) > most) End(uid, *strangers.begin());
    } catch (const Failure& failure) {
      // Out of fds, the listener stays readable, and watching it would spin.
      Log(Level::kWarning, failure.what());
      watch_.reset();
    }
  }

  void NoStranger(uid_t uid, std::uint64_t id) {
    const auto strangers = strangers_.find(uid);
    if (strangers == strangers_.end()) return;
    strangers->second.erase(id);
    if (strangers->second.empty()) strangers_.erase(strangers);
  }

  void End(uid_t uid, std::uint64_t id) {
    NoStranger(uid, id);
    connections_.erase(id);
  }

  Connection::Shared shared_;
  Fd listener_;
  std::optional<Watch> watch_;
  Ticker resume_;
  std::unordered_map<std::uint64_t, Connection> connections_;
  // Connections that have yet to say hello, which no tenant's limit counts. A user's oldest gives
  // way to a new one.
  std::map<uid_t, std::set<std::uint64_t>> strangers_;
  std::uint64_t last_connection_ = 0;
};

SessionServer::SessionServer(EventLoop& loop, Engine& engine, SessionRegistry& registry,
                             Fd listener)
    : impl_(std::make_unique<Impl>(loop, engine, registry, std::move(listener))) {}

SessionServer::~SessionServer() = default;

void SessionServer::Replace(Fd listener) { impl_->Replace(std::move(listener)); }

}  // namespace commpool::daemon
