// The rules of leases written a second time, as plainly as possible: one list, searched by brute
// force. It shares no logic with the ledger.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

// Tell it each call that the ledger got, and then Check() the ledger and its effects against it.
class LedgerModel {
 public:
  enum class Stage { kWaiting, kAdmitted, kHeld, kDraining };

  struct Entry {
    Stage stage;
    std::optional<SessionId> session;
    std::string tenant;
    PoolId pool;
    Bytes size;
    GroupLabel group;
    Origin origin = Origin::kDaemon;
    Time deadline;  // Of its wait, or of its TTL if it has no session.
    Duration ttl{};
    bool registered = false;
    bool revoked = false;
    SlabId slab{};
  };

  struct Session {
    std::string tenant;
    Time heard;
    bool connected = true;
  };

  struct Slab {
    enum class Stage { kCreating, kUnused, kLeased, kFreeing } stage;
    PoolId pool;
    Bytes size;
    std::string tenant;                 // Empty until it is first leased.
    std::optional<Time> reusable_from;  // When it was cleanly given back.
  };

  explicit LedgerModel(LedgerOptions options) : options_(std::move(options)) {}

  const std::map<LeaseId, Entry>& entries() const { return entries_; }
  const std::map<SessionId, Session>& sessions() const { return sessions_; }
  const std::map<SlabId, Slab>& slabs() const { return slabs_; }

  void Advance(Time now);
  void Open(SessionId id, const std::string& tenant) { sessions_[id] = {tenant, now_}; }
  void Heard(SessionId id) { sessions_.at(id).heard = now_; }
  void Disconnect(SessionId id);
  void Close(SessionId id);
  void Request(LeaseId id, const SessionRequest& request);
  void Request(LeaseId id, const OperatorRequest& request);
  void Register(LeaseId id) { entries_.at(id).registered = true; }
  void Release(const std::vector<SlabReturn>& slabs);
  void Renew(LeaseId id) { entries_.at(id).deadline = now_ + entries_.at(id).ttl; }
  void Revoke(LeaseId id);
  void Created(SlabId id) { slabs_.at(id).stage = Slab::Stage::kUnused; }
  void Failed(SlabId id);
  void Freed(SlabId id) { slabs_.erase(id); }

  // Fails the running test if the ledger departs from the model or breaks a promise.
  void Check(const Ledger& ledger, const Effects& effects);

 private:
  std::vector<LeaseId> Where(const auto& matches) const;
  bool Fits(const Entry& entry) const;
  bool RankHolds(const Entry& entry) const;
  bool HasWaiters(PoolId pool) const;
  bool PeersMayWrite(const Entry& entry) const;
  LeaseState StateOf(const Entry& entry) const;
  void LetGo(LeaseId id, bool clean);
  void Refuse(LeaseId id, Code code);
  void RefusePending(SessionId id);
  void Settle();

  void Observe(const CreateSlab& create);
  void Observe(const FreeSlab& free);
  void Observe(const Event& event);
  void Observe(const Refusal& refusal);
  void Observe(const auto& /*other*/) {}
  void CheckLeases(const Ledger& ledger) const;
  void CheckPool(PoolId pool, const Ledger& ledger) const;

  LedgerOptions options_;
  Time now_;
  std::map<SessionId, Session> sessions_;
  std::map<LeaseId, Entry> entries_;
  std::map<SlabId, Slab> slabs_;
  std::map<LeaseId, Code> refusals_due_;
  std::optional<Bytes> failed_size_;    // Of a creation that has just failed.
  std::map<LeaseId, LeaseState> told_;  // What a watcher of the events believes.
};

}  // namespace commpool::daemon
