// The rules of leases written a second time, as plainly as possible: one list, searched by brute
// force. It shares no logic with the ledger.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

// Tell it each call that the ledger got, and then Check() the ledger and its effects against it.
//
// It works out for itself who holds what. It does not say who is admitted or refused: it sees who
// was, and demands a reason for that, and for everyone who still waits.
class LedgerModel {
 public:
  // The code that the call must have thrown, in which case it has changed nothing.
  using Verdict = std::optional<Code>;

  enum class Stage { kOpening, kWaiting, kAdmitted, kHeld, kDraining };

  // What is true of an entry only until the end of the next Check().
  struct Moment {
    bool fresh = false;
    bool paid = false;
    bool admitted = false;
    bool unnamed = false;
    bool was_openable = false;
    bool over = false;  // Refused, answered or ended.
    std::optional<Code> refused;
    std::optional<Code> may_fail;  // With this code, for the reason `why`.
    std::string_view why;
    bool must_be_answered = false;
  };

  struct Entry {
    bool granted() const { return stage >= Stage::kHeld; }
    bool has_name() const {
      return kind != Kind::kGroup && kind != Kind::kClaim && kind != Kind::kParked;
    }
    bool TooOldFor(const Entry& reader) const {
      return version && reader.version && *version <= *reader.version;
    }
    bool timed() const { return published && kind != Kind::kHandoff; }

    Stage stage = Stage::kWaiting;
    Kind kind = Kind::kGroup;
    PoolId pool;
    Bytes size = 0;
    std::string tenant;
    std::optional<SessionId> asker;
    std::uint64_t group = 0;
    std::uint32_t rank = 0;
    Origin origin = Origin::kDaemon;
    std::string name;
    std::optional<std::int64_t> version;  // Of a request to open, the one that is too old.
    PoolId parked_from{};
    OpenMode mode = OpenMode::kRead;
    Duration ttl{};
    Time deadline;  // Of its wait, and then of its publication.
    Gang gang;
    std::uint64_t order = 0;  // Shared by a whole gang.
    std::uint64_t since = 0;  // Its order, or that of the rank or the claim that it adds to.
    int pid = 0;
    bool grows = false;
    Bytes for_slab = 0;
    bool from_holder = false;
    std::map<SessionId, std::uint32_t> holds;
    SlabId slab{};
    LeaseState told = LeaseState::kActive;  // What a watcher of the events believes.
    std::optional<Bytes> told_size;
    bool linked = false;
    bool draft = false;  // A version, or a hand-off that has lost its name in a restart.
    bool published = false;
    bool has_slab = false;
    bool registered = false;
    bool revoked = false;
    bool spoiled = false;  // Someone who should not may still have its slab.
    Moment now;
  };

  struct Session {
    Process process;
    Time silent_from;
  };

  struct Slab {
    enum class Stage { kCreating, kNew, kLeased, kWarm, kUnwanted, kFreeing } stage;
    PoolId pool;
    Bytes size;
    std::string tenant;
    Time warm_until;
    std::string use;  // Who may have it next. Empty for any lease that does not stay mapped.
    std::set<SessionId> mappers;
    bool spoiled = false;
  };

  explicit LedgerModel(LedgerOptions options) : options_(std::move(options)) {}

  const std::map<LeaseId, Entry>& entries() const { return entries_; }
  const std::map<SessionId, Session>& sessions() const { return sessions_; }
  const std::map<SlabId, Slab>& slabs() const { return slabs_; }
  const std::map<LeaseId, Entry>& kept() const { return kept_; }
  // The kinds of admission and refusal that there have been.
  const std::set<std::string_view>& seen() const { return seen_; }

  // What the name may mean to the tenant. More than one only if it shares with several tenants.
  std::vector<LeaseId> Meanings(PoolId pool, const std::string& tenant,
                                const std::string& name) const;

  void Advance(Time now);
  Verdict Open(SessionId id, const Process& process);
  void Heartbeat(SessionId id) { sessions_.at(id).silent_from = now_ + options_.lease_ttl; }
  void Disconnect(SessionId id);
  void Close(SessionId id);

  Verdict Request(LeaseId id, const SessionRequest& request);
  Verdict Request(LeaseId id, const OperatorRequest& request);
  Verdict Request(LeaseId id, const OpenRequest& request);
  // REQUIRES: it is for no growth that could be granted.
  Verdict Request(LeaseId id, const ResizeRequest& request);
  void Cancel(SessionId session, LeaseId id);

  Verdict Deposit(SessionId session, LeaseId id);
  Verdict Register(SessionId session, LeaseId id);
  Verdict Publish(SessionId session, LeaseId id);
  Verdict Join(SessionId session, PoolId pool, const std::string& name, LeaseId id);
  void Unmap(SessionId session, const std::vector<SlabId>& slabs);
  void NoteKeepsNothing(SessionId session);
  // REQUIRES: the name has at most one meaning.
  Verdict Unlink(SessionId session, PoolId pool, const std::string& name,
                 std::optional<LeaseId> only);
  Verdict Release(SessionId session, const std::vector<SlabReturn>& slabs);

  Verdict Renew(LeaseId id, std::optional<Duration> ttl);
  Verdict Release(LeaseId id);
  Verdict Revoke(LeaseId id);
  void Configure(const LedgerOptions& options);
  Verdict SetQuota(PoolId pool, const std::string& tenant, std::optional<Bytes> quota);
  Verdict SetShare(const std::string& one, const std::string& other, bool shared);
  void SetState(PoolId pool, PoolState state);

  void Created(SlabId id) { slabs_.at(id).stage = Slab::Stage::kNew; }
  void Failed(SlabId id, Code code);
  void Freed(SlabId id) { slabs_.erase(id); }

  // The record lacks what the last event did to these leases, and perhaps to the rules.
  void Rewind(const LedgerModel& before, const std::vector<LeaseId>& ids, bool rules);
  // `next` has been restored from `accounts`. They are asked only for the new ids of sessions, and
  // for which waiters the record has.
  void Restart(const Ledger& next, const Accounts& accounts, bool fd_store);

  // Throws std::logic_error if the ledger departs from the model or breaks a promise.
  void Check(const Ledger& ledger, const Effects& effects);

 private:
  using Members = std::vector<const Entry*>;

  // A whole gang in the line.
  struct Place {
    Members members;
    bool at_quota = false;  // Or it may be held up by one that is.
  };

  // In ledger_model.cc.
  const std::string& NameOf(PoolId pool) const { return options_.pools[Number(pool)].name; }
  Entry* Held(SessionId session, LeaseId id);
  Verdict MayReturn(SessionId session, const std::vector<SlabReturn>& slabs);
  bool NameIsTaken(const Entry& wanted) const;
  static std::string UseOf(const Entry& lease);
  void Map(const Entry& lease, SessionId session);
  void Unpublish(LeaseId id);
  Verdict NeedsTtl(LeaseId id) const;
  bool Sees(const std::string& tenant, const std::string& owner) const;
  bool ProcessHoldsAnything(const Entry& request, PoolId pool) const;
  bool RankHolds(const Entry& request) const;
  bool HeldBefore(SessionId session, const Entry& waiter) const;
  void Ask(LeaseId id, Entry request, Duration timeout);
  void Fail(Entry& request, Code code, std::string_view why);
  void FailRequests(SessionId id);
  void DropHold(LeaseId id, SessionId session, bool clean);
  void Unname(LeaseId id);
  bool Abandoned(const Entry& lease) const;
  Bytes Charged(PoolId pool, const std::string* tenant, bool with_refused = false) const;
  std::map<std::string, TenantUse> Uses() const;

  // In ledger_model_line.cc: who may wait, go ahead or be refused.
  Members GangOf(const Entry& entry) const;
  std::optional<Bytes> QuotaOf(const Entry& entry) const;
  bool Shut(const Entry& entry) const;
  bool OverQuota(const Members& gang, bool with_refused) const;
  bool OverLimit(const Members& gang) const;
  bool NeverFits(const Members& gang) const;
  bool NoRoomForTwo(const Entry& request) const;
  std::vector<Place> Line(bool as_it_was) const;
  Bytes HeldSince(const Entry& waiter, bool later) const;
  bool WaitsForEarlier(const Members& waiter) const;
  bool FinishesWork(const Entry& request, const Members& waiter) const;
  bool MustBeLetPast(const Members& gang, const Members& waiter) const;
  bool HasToWait(const Members& gang, const std::vector<Place>& line) const;
  std::string_view WhyRefused(const Entry& entry, const std::vector<Place>& line) const;
  std::string_view WhyNotOpened(const Entry& entry) const;
  void CheckAdmission(LeaseId id, const Entry& entry);
  void CheckPassing(LeaseId id, const Entry& entry, const Members& first);
  void CheckRequests(const Ledger& ledger);

  // In ledger_model_checks.cc.
  static bool Suits(const Entry& lease, OpenMode mode);
  void Observe(const CreateSlab& create);
  void Observe(const FreeSlab& free);
  void Observe(const Event& event);
  void Observe(const Opened& opened);
  void Observe(const Done& done);
  void Observe(const Refusal& refusal);
  void Observe(const auto& /*for the record*/) {}
  void ObserveGrant(const Lease& lease, Entry& entry);
  Entry& Unanswered(LeaseId id);
  void CheckLeases(const Ledger& ledger) const;
  void CheckPool(PoolId pool, const Ledger& ledger);
  void CheckTenants(const Ledger& ledger);

  LedgerOptions options_;
  Rules live_;
  Time now_;
  std::map<LeaseId, Entry> kept_;  // The places of those who waited before a restart.
  std::map<std::tuple<SessionId, PoolId, std::uint64_t, std::uint32_t>, std::uint64_t> rank_since_;
  std::map<SessionId, Session> sessions_;
  std::map<LeaseId, Entry> entries_;
  std::map<SlabId, Slab> slabs_;
  std::set<std::string_view> seen_;
  std::set<LeaseId> done_;  // Requests that must have succeeded at once, with no hold.

  // As of the last Check().
  std::map<std::string, TenantUse> uses_;
  std::map<PoolId, Bytes> bytes_;
  int opened_ = 0;  // Since then.
};

}  // namespace commpool::daemon
