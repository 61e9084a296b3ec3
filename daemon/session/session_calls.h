// What the calls of session.proto mean.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>

#include "common/packet_socket.h"
#include "commpool/v1/session.pb.h"
#include "daemon/engine.h"

namespace commpool::daemon {

v1::SessionReply ErrorReply(std::uint64_t id, const Failure& failure);

// Translates one client's requests onto the engine.
class SessionCalls {
 public:
  // Sends a reply. For a grant, the sender attaches the slab's fd.
  using Send = std::function<void(v1::SessionReply)>;

  SessionCalls(Engine& engine, std::uint64_t daemon_id, int pid, std::string tenant, Send send);
  SessionCalls(const SessionCalls&) = delete;

  // Answers the packet exactly once, whatever is in it. Takes its fd if the call keeps one.
  void Handle(Packet& packet);

  // Takes back a lease whose grant could not be sent.
  void TakeBack(LeaseId lease);

  // The socket has closed. Returns whether the process still holds leases.
  bool Disconnected();

  // The process has died. One of these two must end an open session before this is destroyed,
  // unless the loop has stopped.
  void Died();

 private:
  // Returns false if the reply is sent by other means.
  bool Dispatch(const v1::SessionRequest& request, Fd& fd, v1::SessionReply& reply);
  void Hello(const v1::Hello& hello, v1::Welcome& welcome);
  void Heartbeat(v1::News& news);
  void OpenPool(const v1::OpenPool& open, const Fd& shown, v1::PoolAccess& access);
  void LeaseSlab(std::uint64_t id, const v1::LeaseSlab& lease);
  void DepositSlab(const v1::DepositSlab& deposit, Fd& fd);
  void RegisterSlab(const v1::RegisterSlab& registration);
  void Close(Cause cause);
  bool MayLease(PoolId pool) const;

  Engine& engine_;
  const std::uint64_t daemon_id_;
  const int pid_;
  const std::string tenant_;
  const Send send_;
  bool greeted_ = false;
  std::optional<SessionId> session_;  // From hello to the end of the session.
  std::set<PoolId> shown_;            // The GPUs that the client has shown it can open.
};

}  // namespace commpool::daemon
