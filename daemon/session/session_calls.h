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

// Translates one connection's requests onto the engine.
class SessionCalls {
 public:
  using Send = std::function<void(Outgoing)>;

  // `evict` is as for SessionRegistry::Join.
  SessionCalls(Engine& engine, SessionRegistry& registry, Peer peer, Send send, Task evict);
  SessionCalls(const SessionCalls&) = delete;

  // Answers the packet exactly once, whatever is in it. Takes its fd if the call keeps one.
  void Handle(Packet& packet);

  // Takes back a hold whose grant could not be sent.
  void TakeBack(LeaseId lease);

  // The socket has closed. Unless it is evicted or the loop has stopped, call this before
  // destroying one that has a session.
  void Disconnected();

  bool has_session() const { return session_.has_value(); }
  // It has said goodbye, or has been refused a session.
  bool ended() const { return !peer_ && !session_; }

 private:
  // Returns false if the reply is sent by other means.
  bool Dispatch(const v1::SessionRequest& request, Fd& fd, Outgoing& answer);
  void Hello(const v1::Hello& hello, v1::Welcome& welcome);
  void Heartbeat(const v1::Heartbeat& heartbeat, v1::News& news);
  void OpenPool(const v1::OpenPool& open, const Fd& shown, v1::PoolAccess& access);
  void LeaseSlab(std::uint64_t id, const v1::LeaseSlab& lease);
  void ClaimRoom(std::uint64_t id, const v1::ClaimRoom& claim);
  bool ResizeClaim(std::uint64_t id, const v1::ResizeClaim& resize);
  bool ParkChunk(std::uint64_t id, const v1::ParkChunk& park);
  void UnmapSlabs(const v1::UnmapSlabs& unmap);
  void GetDemand(const v1::GetDemand& get, v1::Demand& demand) const;
  void NoteRegions(const v1::Heartbeat& heartbeat);
  void NoteKeptSlabs(const v1::Heartbeat& heartbeat, v1::News& news);
  void CreateBuffer(std::uint64_t id, const v1::CreateBuffer& create);
  Outgoing JoinDraft(const v1::JoinDraft& join);
  void OpenBuffer(std::uint64_t id, const v1::OpenBuffer& open);
  void PublishBuffer(const v1::PublishBuffer& publish, Fd& door);
  void UnlinkBuffer(const v1::UnlinkBuffer& unlink);
  void DepositSlab(std::uint64_t id, const v1::DepositSlab& deposit, Fd& fd);
  void RegisterSlab(const v1::RegisterSlab& registration);
  void ListHolds(const v1::ListHolds& list, v1::Holds& holds) const;
  void Cancel(const v1::Cancel& cancel);

  template <typename Request>
  void Ask(std::uint64_t id, Request request, bool to_read);
  bool MayUse(PoolId pool) const;
  PoolId UsablePool(const std::string& name) const;

  Engine& engine_;
  SessionRegistry& registry_;
  std::optional<Peer> peer_;  // Until hello.
  const Send send_;
  const Task evict_;
  std::optional<SessionId> session_;  // From hello to goodbye.
  std::string space_;                 // These two are as in hello.
  std::string job_;
  std::set<PoolId> shown_;                    // The GPUs that the client has shown it can open.
  std::map<std::uint64_t, LeaseId> waiting_;  // By the id of the request.
  // Leases whose deposits are being checked. A check that outlives this finds the pointer dead.
  const std::shared_ptr<std::set<LeaseId>> checking_ = std::make_shared<std::set<LeaseId>>();
};

}  // namespace commpool::daemon
