// One client of the session socket.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "daemon/base/event_loop.h"
#include "daemon/engine/engine.h"
#include "daemon/session/session_calls.h"
#include "daemon/session/session_registry.h"

namespace commpool::daemon {

// Moves packets. No request is read while a reply is unsent, so a client that never reads stalls
// only itself and cannot make the daemon's memory grow.
class Connection {
 public:
  // What the connections of a server have in common.
  struct Shared {
    EventLoop& loop;
    Engine& engine;
    SessionRegistry& registry;
    std::vector<char> buffer = std::vector<char>(kMaxPacketBytes);
  };

  // Calls `on_session` when it has a session. Calls `on_end`, which must destroy the connection,
  // when it is over. Without a session it may be destroyed at any time.
  Connection(Shared& shared, Fd socket, Task on_session, Task on_end);
  Connection(const Connection&) = delete;
  ~Connection();

 private:
  void OnReady();
  // Returns false once the socket has closed.
  bool ReadOne();
  void Send(Outgoing message);
  // Returns false if the reply must wait for the client to read.
  bool TrySend(Outgoing& message);
  void Flush();
  void TakeBackUnsent();
  void CloseSocket();

  Shared& shared_;
  Task on_session_;
  const Task on_end_;
  Fd socket_;
  std::optional<Watch> watch_;
  std::optional<SessionCalls> calls_;
  std::deque<Outgoing> outbox_;
  std::vector<LeaseId> unsent_;  // Grants that will never reach the client.
};

}  // namespace commpool::daemon
