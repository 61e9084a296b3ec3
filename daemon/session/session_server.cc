#include "daemon/session/session_server.h"

#include <sys/socket.h>

#include <random>
#include <unordered_map>

#include "daemon/log.h"
#include "daemon/session/connection.h"

namespace commpool::daemon {
namespace {

constexpr std::chrono::milliseconds kAcceptPause(250);

std::uint64_t RandomId() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1)(source);
}

}  // namespace

class SessionServer::Impl {
 public:
  Impl(EventLoop& loop, Engine& engine, Fd listener)
      : shared_{loop, engine, RandomId()},
        listener_(std::move(listener)),
        resume_(loop, kAcceptPause, [this] { Listen(); }) {
    Peer::Prepare(listener_.get());
    Listen();
  }

 private:
  void Listen() {
    if (!watch_) watch_.emplace(shared_.loop, listener_.get(), [this] { Accept(); });
  }

  void Accept() {
    try {
      const int socket = ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (socket < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
      Fd owned(CheckErrno(socket, "cannot accept a client"));
      const std::uint64_t id = ++last_connection_;
      connections_.try_emplace(id, shared_, std::move(owned),
                               [this, id] { connections_.erase(id); });
    } catch (const Failure& failure) {
      // Out of fds, the listener stays readable, and watching it would spin.
      Log(Level::kWarning, failure.what());
      watch_.reset();
    }
  }

  Connection::Shared shared_;
  Fd listener_;
  std::optional<Watch> watch_;
  Ticker resume_;
  std::unordered_map<std::uint64_t, Connection> connections_;
  std::uint64_t last_connection_ = 0;
};

SessionServer::SessionServer(EventLoop& loop, Engine& engine, Fd listener)
    : impl_(std::make_unique<Impl>(loop, engine, std::move(listener))) {}

SessionServer::~SessionServer() = default;

}  // namespace commpool::daemon
