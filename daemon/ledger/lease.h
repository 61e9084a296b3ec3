// What the ledger keeps, and what it asks of the world.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/bytes.h"
#include "common/failure.h"
#include "daemon/base/units.h"
#include "daemon/ledger/kinds.h"

namespace commpool::daemon {

// What remains of `limit`, which is 0 if more than that is used.
inline Bytes Left(Bytes limit, Bytes used) { return used < limit ? limit - used : 0; }

enum class LeaseId : std::uint64_t {};
enum class SessionId : std::uint64_t {};
enum class SlabId : std::uint64_t {};
enum class PoolId : std::size_t {};  // An index into the ledger's pools.

template <typename Id>
constexpr std::uint64_t Number(Id id) {
  return static_cast<std::uint64_t>(id);
}

// An instant of the time that the daemon has spent awake. See AwakeClock.
using Time = std::chrono::time_point<class AwakeClock, Duration>;

// The numbers of these are those of the enums in proto/.
enum class LeaseState { kActive = 1, kExpired, kRevoked, kDraining, kReleased };
enum class Origin { kNone, kDaemon, kClient };
enum class Registration { kNone = 1, kLocal, kSymmetric };
enum class OpenMode { kRead = 1, kAttach, kReceive, kFetch };
enum class PoolState { kOpen = 1, kCordoned, kClosed };
enum class Obstacle { kNone, kRoom, kQuota, kOrder, kPeers, kName };
enum class Cause {
  kGranted = 1,
  kReleased,
  kTtlPassed,
  kDisconnected,
  kResumed,
  kRevoked,
  kHolderDied,
  kDrained,
  kLost,
  kShrunk,
  kGrown,
  kHolderExited,
};

struct GroupLabel {
  std::uint64_t id = 0;
  std::string name;
  std::string job;
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
};

// A byte of a file that a process keeps locked until its address space goes. All 0 if it has none.
struct ExecLock {
  std::uint64_t inode = 0;
  std::uint64_t offset = 0;
};

// The process behind a session.
struct Process {
  int pid = 0;  // 0 if it cannot be seen from here.
  std::string tenant;
  std::uint64_t start_time = 0;  // Tells it from a later process with its pid. 0 if unknown.
  std::uint64_t token = 0;       // Names its session across restarts.
  ExecLock exec_lock;
};

struct Holder {
  SessionId session;
  int pid;
};

struct Hold : Holder {
  std::uint32_t count = 1;  // A session may open one named buffer many times.
};

// What a process calls a named lease.
struct Name {
  PoolId pool;
  std::string tenant;
  std::string text;
  std::string space;  // The namespace. Usually empty.

  auto operator<=>(const Name&) const = default;
};

struct Version {
  std::int64_t number = 0;
  std::uint64_t created_unix_ms = 0;
  // Once its writer has gone, only the processes that started before `writer_seen` may open it.
  bool run_only = false;
  std::uint64_t writer_seen = 0;  // On the clock of Process::start_time.
};

// How far a lease has come with its name. The numbers are in the record.
enum class Naming {
  kNone,       // It never had one, or has lost it for good.
  kDraft,      // It takes the name only as it is published.
  kLinked,     // The name is taken.
  kPublished,  // And opens it.
};

struct Lease {
  const KindTraits& traits() const { return TraitsOf(kind); }
  bool is_room() const { return traits().form == Form::kRoom; }
  bool named() const { return traits().form == Form::kName; }
  bool is_promise() const { return kind == Kind::kPromise; }
  bool in_use() const { return size > 0 && !lazy; }
  bool granted() const { return slab != SlabId{}; }
  bool draft() const { return naming == Naming::kDraft; }
  bool linked() const { return naming >= Naming::kLinked; }
  bool published() const { return naming == Naming::kPublished; }
  bool held_by_ttl() const { return published() && traits().own_ttl; }
  Name full_name() const { return {pool, tenant, name, space}; }
  // Whether `hold` is its creator's.
  bool IsWriters(const Holder& hold) const { return holder && holder->session == hold.session; }
  // A version's writer holds it for as long as it lives, or until the next takes the name.
  bool has_live_writer() const {
    return version && std::ranges::any_of(holds, [&](const Hold& hold) { return IsWriters(hold); });
  }
  // Tells a version from every other. The id alone would not, since another daemon repeats it.
  std::uint64_t stamp() const {
    return version ? (version->created_unix_ms << 22) ^ Number(id) : 0;
  }

  LeaseId id{};
  PoolId pool{};
  SlabId slab{};     // Set at the grant.
  Bytes size = 0;    // What is charged.
  Bytes length = 0;  // What was asked for.
  Kind kind = Kind::kGroup;
  LeaseState state = LeaseState::kActive;
  std::string tenant;
  std::optional<Holder> holder;  // Whom it was granted to, who may have let go since.
  std::vector<Hold> holds;       // Only a named lease can have more than one.
  GroupLabel group;
  Origin origin = Origin::kDaemon;
  bool has_slab = false;  // The daemon has its fd: not before a deposit, nor after most restarts.
  bool tainted = false;   // Its slab must not be used again.
  Registration registration = Registration::kNone;
  std::vector<std::string> communicators;
  Duration ttl{};
  Time since;  // Its grant, or when it last came into use or went out of it. Not in the record.

  // Its place in the order of arrival: the id of the request, or of its gang's last. Whatever a
  // group's rank adds to its slabs takes their place, and their `skipped`.
  LeaseId place{};
  bool skipped = false;  // It passed the first in line only because its process was a holder.
  Bytes leaving = 0;     // What its holder is giving up, which may be promised.
  bool lazy = false;     // Its holder gives up as much of it as it is asked for.
  bool sole = false;     // See ClaimRoom in session.proto.
  PoolId parked_from{};  // Of Kind::kParked, and of the promise of a departure.

  // These are of a promise.
  bool departs = false;  // It is the host's room for chunks that leave a GPU.
  bool owes = false;    // A departure counts on the host room that it frees, so it is served first.
  bool broken = false;  // Those who were to give its room up have stayed.
  std::optional<Bytes> quota;  // Its tenant's, if it was granted beyond that.

  std::string name;
  std::string space;
  std::optional<Version> version;  // Of Kind::kVersion.
  Naming naming = Naming::kNone;
  bool writable = false;  // By those who open it.
};

// Create this slab, and then call Ledger::SlabCreated or Ledger::SlabFailed.
struct CreateSlab {
  PoolId pool;
  SlabId slab;
  Bytes size;
};

// Destroy this slab, and then call Ledger::SlabFreed. A client may never have deposited it.
struct FreeSlab {
  PoolId pool;
  SlabId slab;
};

// A lease has changed its state or its size. With Cause::kGranted, this answers its request.
struct Event {
  Cause cause;
  Lease lease;
};

// A lease or a place in the line has changed in a way that is no event, but must outlast a restart.
struct LeaseChanged {
  LeaseId lease;
};

// So have the rules that operators set.
struct NewRules {};

// Answers a request to open a named lease, which now has one more hold.
struct Opened {
  LeaseId request;
  Lease lease;
};

// Answers a request that has succeeded with no new hold.
struct Done {
  LeaseId request;
};

// The other answer to a request.
struct Refusal {
  LeaseId lease;
  Failure why;
};

using Effect =
    std::variant<CreateSlab, FreeSlab, Event, LeaseChanged, NewRules, Opened, Done, Refusal>;
using Effects = std::vector<Effect>;

}  // namespace commpool::daemon
