// The way of a request for room, from its arrival to its answer.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/ledger/lease_table.h"
#include "daemon/ledger/queue.h"

namespace commpool::daemon {

// A request is in the queue, or else has been admitted to its pool. Each is answered once.
class RoomRequests {
 public:
  // How long after a restart the waiters have to ask again. The library takes a tenth of a second.
  static constexpr std::chrono::seconds kPlacesKeptFor{2};
  // The slabs of parked chunks stay idle in any number, and each has one of the daemon's fds.
  static constexpr Bytes kLeastChunk = 2 << 20;

  // How long a request waits beyond its timeout for the next piece of room that is due to it.
  static constexpr std::chrono::seconds kGrace{3};

  // A lender that has not begun to leave after this long is taken to be stuck.
  static constexpr std::chrono::seconds kTimeToLeave{5};
  // For this long no holder is told of the waiter that a stuck lender has passed.
  static constexpr std::chrono::seconds kTimeToTryAgain{60};
  static constexpr int kMostStuck = 3;

  RoomRequests(Context& context, SessionTable& sessions, WaitList& waiters, NameTable& names,
               LeaseTable& leases)
      : context_(context), sessions_(sessions), waiters_(waiters), names_(names), leases_(leases) {}

  // Null once it has been answered, and for a request to open a name.
  const RoomRequest* Find(LeaseId id) const;
  const Queue& queue() const { return queue_; }
  // As of the last Schedule().
  const Asks& asks() const { return asks_; }

  // As Ledger::Request.
  LeaseId Add(SessionRequest asked, LeaseId into = {});
  LeaseId Add(const ResizeRequest& resize);
  LeaseId Add(OperatorRequest asked);

  // Admits those that may go now, and grants those that are ready.
  void Schedule();
  // Call it first when a limit, a quota or a request's readers have changed.
  void Reconsider() { queue_.Reconsider(); }

  // Gives a waiter whose deadline has passed a later one, if its room is on the way.
  bool Extend(LeaseId id);
  // Refuses a request, whatever its stage. The rest of its gang fall with it.
  void Withdraw(LeaseId id, const Failure& why);
  // REQUIRES: the request is in the queue.
  void RefuseIfUnsatisfiable(LeaseId id);
  // Refuses those that have been admitted to a pool that is now closed.
  void RefuseAdmitted(PoolId pool);
  // As Ledger::SlabFailed.
  void SlabFailed(PoolId pool, SlabId slab, const Failure& why);

  // The request as the record is to have it. Nullopt unless it has a place in the line.
  std::optional<RoomRequest> PlaceOf(LeaseId request) const;
  const std::set<LeaseId>& recorded_places() const { return recorded_places_; }
  // As Queue::KeepPlace, for kPlacesKeptFor.
  void KeepPlace(RoomRequest waiter);

 private:
  // On which a request seeks its room.
  struct Terms {
    Gang gang;
    bool paid = false;  // Its tenant has just given up at least as much of the pool for it.
    Duration timeout{};
    std::string_view advice;  // Lacks only what to do about the room.
  };

  void Check(const SessionRequest& asked) const;
  Lease* SourceOf(const SessionRequest& asked) const;
  LeaseId AnswerAtOnce();
  RoomRequest& NewRequest(Name name, Bytes size, Kind kind);
  void Draw(RoomRequest& request, Lease& claim);
  void EndTraded(const Lease& wanted, std::span<const SlabReturn> trade);
  void AdmitOrEnqueue(RoomRequest& request, const Terms& terms);
  void MakeTopUpsGiveWay(PoolId pool);
  void FollowHoldings(RoomRequest& request);
  bool AdmitAll();
  Queue::Requests AdmitSwap();
  void BreakUnkeptPromises(PoolId id);
  bool AskLenders();
  bool LetStuckLenderGo();
  void NoteLeftQueue(LeaseId id);
  void Refuse(const Lease& request, Failure why);

  Context& context_;
  SessionTable& sessions_;
  WaitList& waiters_;
  NameTable& names_;
  LeaseTable& leases_;
  std::map<LeaseId, RoomRequest> requests_;  // The other tables point into this.
  Queue queue_{context_.pools, context_.policy, sessions_.holders(),
               [this](const Lease& request) { return names_.ReadersOf(request); }};
  Time places_kept_until_;
  std::set<LeaseId> recorded_places_;  // Requests whose place is in the record.
  // Of those in the queue.
  std::set<LeaseId> top_ups_;
  std::set<LeaseId> departures_;
  std::set<LeaseId> followers_;  // Their sizes follow what their processes hold.
  Asks asks_;
};

}  // namespace commpool::daemon
