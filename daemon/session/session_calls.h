// What the calls of session.proto mean.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "common/packet_socket.h"
#include "daemon/engine/engine.h"
#include "daemon/session/outgoing.h"
#include "daemon/session/session_registry.h"

namespace commpool::daemon {

// What the calls of one connection have in common.
struct Caller {
  Engine& engine;
  SessionRegistry& registry;
  std::optional<Peer> peer;  // Until hello.
  const std::function<void(Outgoing)> send;
  const Task evict;                  // As for SessionRegistry::Join.
  std::optional<SessionId> session;  // From hello to goodbye.
  v1::Hello hello;
  std::set<PoolId> shown;                      // The GPUs that the client has shown it can open.
  std::map<std::uint64_t, LeaseId> waiting;    // By the id of the request.
  std::optional<std::uint64_t> awaits_demand;  // The id of that request.
  std::shared_ptr<Task> on_demand;
  // Leases whose deposits are being checked. A check that outlives this finds the pointer dead.
  const std::shared_ptr<std::set<LeaseId>> checking = std::make_shared<std::set<LeaseId>>();
};

// Translates one connection's requests onto the engine.
class SessionCalls {
 public:
  SessionCalls(Engine& engine, SessionRegistry& registry, Peer peer,
               std::function<void(Outgoing)> send, Task evict)
      : caller_{engine, registry, std::move(peer), std::move(send), std::move(evict)} {}
  SessionCalls(const SessionCalls&) = delete;

  // Answers the packet exactly once, whatever is in it. Takes its fd if the call keeps one.
  void Handle(Packet& packet);

  // Takes back a hold whose grant could not be sent.
  void TakeBack(LeaseId lease);

  // The socket has closed. Unless it is evicted or the loop has stopped, call this before
  // destroying one that has a session.
  void Disconnected();

  bool has_session() const { return caller_.session.has_value(); }
  // It has said goodbye, or has been refused a session.
  bool ended() const { return !caller_.peer && !caller_.session; }

 private:
  Caller caller_;
};

}  // namespace commpool::daemon
