// One client of the session socket.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "daemon/engine.h"
#include "daemon/event_loop.h"
#include "daemon/session/peer.h"
#include "daemon/session/session_calls.h"

namespace commpool::daemon {

// Moves packets, and watches the client's process. It outlives its socket for as long as that
// process lives and holds leases.
//
// No request is read while a reply is unsent, so a client that never reads stalls only itself and
// cannot make the daemon's memory grow.
class Connection {
 public:
  // What the connections of a server have in common.
  struct Shared {
    EventLoop& loop;
    Engine& engine;
    std::uint64_t daemon_id;
    std::vector<char> buffer = std::vector<char>(kMaxPacketBytes);
  };

  // Calls `on_end`, which must destroy the connection, once nothing is left of the session.
  Connection(Shared& shared, Fd socket, Task on_end);
  Connection(const Connection&) = delete;

 private:
  void OnReady();
  void Identify();
  // Returns false once the socket has closed.
  bool ReadOne();
  void Send(v1::SessionReply reply);
  // Returns false if the reply must wait for the client to read.
  bool TrySend(v1::SessionReply& reply);
  void Flush();
  void TakeBackUnsent();
  void CloseSocket();
  void OnDisconnect();
  void OnDeath();

  Shared& shared_;
  Task on_end_;
  Fd socket_;
  std::optional<Watch> watch_;
  std::optional<Peer> peer_;
  std::optional<SessionCalls> calls_;
  std::deque<v1::SessionReply> outbox_;
  std::vector<LeaseId> unsent_;  // Grants that will never reach the client.
};

}  // namespace commpool::daemon
