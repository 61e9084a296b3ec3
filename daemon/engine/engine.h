// Joins the ledger to the world: gives it the time, and carries out its effects.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>
#include <variant>

#include "daemon/base/event_loop.h"
#include "daemon/engine/card_reader.h"
#include "daemon/engine/counters.h"
#include "daemon/engine/history.h"
#include "daemon/engine/service_manager.h"
#include "daemon/ledger/awake_clock.h"
#include "daemon/ledger/ledger.h"
#include "daemon/record/record.h"
#include "daemon/slabs/device.h"
#include "daemon/slabs/slab_store.h"

namespace commpool::daemon {

// Both servers are translations onto this. Use it only on the loop. Its callbacks may read the
// ledger, but must not change it.
class Engine {
 public:
  // The lease that was granted or opened, null for Done, or the refusal. Valid during the callback.
  using Answer = std::variant<const Lease*, const Failure*>;
  using OnAnswer = std::function<void(Answer)>;
  using OnEvent = std::function<void(const Event&)>;

  // `devices` are those of `options.pools`, in the same order. Restores the accounts in `record`;
  // a SessionRegistry then finds out which of their holders are dead.
  Engine(EventLoop& loop, const LedgerOptions& options, Devices devices,
         const std::filesystem::path& record, FdStore fd_store);

  const Ledger& ledger() const { return ledger_; }
  const Devices& devices() const { return devices_; }
  const Device& device(PoolId pool) const { return *devices_.at(Number(pool)); }
  SlabStore& slabs() { return slabs_; }
  std::uint64_t daemon_id() const { return record_.daemon_id(); }
  std::chrono::system_clock::time_point start_time() const { return start_time_; }
  bool has_fd_store() const { return fd_store_.available(); }
  bool recorded() const { return !unrecorded_; }
  const Counters& counters() const { return counters_; }
  const History& history() const { return history_; }

  // Brings the ledger up to the present.
  void Advance();

  // Brings its view of each GPU up to the present too.
  void ReadCards();

  // Calls `change(ledger)` at the present time, and carries out the effects. Throws what it throws.
  template <typename Change>
  void Apply(Change&& change) {
    Advance();
    cards_.NoteChange();
    std::forward<Change>(change)(ledger_);
    cards_.NoteChange();
    CarryOutEffects();
  }

  // Either throws, or calls `on_answer` exactly once: at once, or later if it returns an id.
  template <typename LeaseRequest>
  std::optional<LeaseId> Request(LeaseRequest request, OnAnswer on_answer) {
    LeaseId id{};
    Asker asker = AskerOf(request);
    asker.on_answer.swap(on_answer);
    Apply([&](Ledger& ledger) {
      cards_.Prepare(request);
      try {
        id = ledger.Request(std::move(request));
      } catch (const Failure& failure) {
        NoteRefusal(asker, failure);
        throw;
      }
      if (ledger.waiters().contains(id)) {
        asker.waiting_since = ledger.now();
        unexplained_.insert(id);
      }
      unanswered_.emplace(id, std::move(asker));
    });
    return unanswered_.contains(id) ? std::optional(id) : std::nullopt;
  }

  // Calls `asked` once, when the session is to give up lazy room, unless it has gone by then. It
  // takes the place of the session's last.
  void WhenAsked(SessionId session, const std::shared_ptr<Task>& asked);

  // Counts and logs the region's latest switch.
  void NoteSwitch(SessionId session, const RegionUse& region);

  // Call it before the session is closed.
  void NoteDeath(SessionId session);

  // Writes the record again, after its file has been removed.
  void RewriteRecord();

  // As Ledger::Configure.
  void Configure(const LedgerOptions& options);

  // Sets who hears of every change of a lease's state. May be null.
  void SetListener(OnEvent listener) { listener_ = std::move(listener); }

 private:
  struct Asker {
    Subject who;
    Bytes size = 0;
    bool opens = false;
    std::optional<SessionId> session;
    std::optional<Time> waiting_since;
    std::optional<History::Id> wait;
    OnAnswer on_answer;
  };

  Asker AskerOf(const SessionRequest& request) const;
  Asker AskerOf(const ResizeRequest& request) const;
  Asker AskerOf(const OpenRequest& request) const;
  static Asker AskerOf(const OperatorRequest& request);
  Subject SubjectOf(SessionId session, PoolId pool, std::string job, std::string name) const;
  void ExplainWaits();
  WallTime StartOf(const Asker& asker) const;

  void Restore();
  void StartTicking(Duration lease_ttl);
  void CarryOutEffects();
  void CarryOut(const CreateSlab& create);
  void CarryOut(const FreeSlab& free);
  void CarryOut(const Event& event);
  void CarryOut(const LeaseChanged& changed_lease);
  void CarryOut(const Opened& opened);
  void CarryOut(const Done& done);
  void CarryOut(const Refusal& refusal);
  void CarryOut(const NewRules& /*rules*/) {}
  void Grant(LeaseId request, const Lease& lease);
  void Reply(const Asker& asker, Answer answer);
  void NoteRefusal(const Asker& asker, const Failure& why);
  void KeepFds(const Lease& lease);

  const std::chrono::system_clock::time_point start_time_ = std::chrono::system_clock::now();
  EventLoop& loop_;
  Ledger ledger_;
  AwakeClock clock_;
  Devices devices_;
  CardReader cards_{ledger_, devices_};
  SlabStore slabs_;
  Record record_;
  std::optional<Failure> unrecorded_;  // Why the record lacks the effects in hand, if it does.
  FdStore fd_store_;
  std::unordered_map<LeaseId, Asker> unanswered_;
  std::set<LeaseId> unexplained_;  // Waiters that are not in the history yet.
  std::map<SessionId, std::weak_ptr<Task>> lenders_;
  Counters counters_;
  History history_;
  OnEvent listener_;
  std::unique_ptr<Ticker> ticker_;
};

}  // namespace commpool::daemon
