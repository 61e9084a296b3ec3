// Serves DIR/public/client.sock.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "daemon/session/connection.h"

namespace commpool::daemon {

// Runs on the loop. Destroy it only after the loop has stopped.
class SessionServer {
 public:
  SessionServer(EventLoop& loop, Engine& engine, SessionRegistry& registry, Fd listener)
      : shared_{loop, engine, registry} {
    Replace(std::move(listener));
  }

  // Accepts clients from this one instead. Those that are connected stay so.
  void Replace(Fd listener);

 private:
  bool IsReady();
  void Accept(Fd socket);
  void NoStranger(uid_t uid, std::uint64_t id);
  void End(uid_t uid, std::uint64_t id);

  Connection::Shared shared_;
  std::optional<Acceptor> acceptor_;
  std::unordered_map<std::uint64_t, Connection> connections_;
  // Connections that have yet to say hello, which no tenant's limit counts. A user's oldest gives
  // way to a new one.
  std::map<uid_t, std::set<std::uint64_t>> strangers_;
  std::uint64_t last_connection_ = 0;
};

}  // namespace commpool::daemon
