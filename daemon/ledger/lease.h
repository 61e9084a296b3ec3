// What the ledger keeps, and what it asks of the world.
#pragma once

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

namespace commpool::daemon {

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
enum class Kind {
  kGroup = 1,
  kClaim,
  kBuffer,
  kHandoff,
  kManual,
  kRegion,
  kParked,
  kPromise,
  kVersion,
};
enum class LeaseState { kActive = 1, kExpired, kRevoked, kDraining, kReleased };
enum class Origin { kNone, kDaemon, kClient };
enum class Registration { kNone = 1, kLocal, kSymmetric };
enum class OpenMode { kRead = 1, kAttach, kReceive, kFetch };
enum class PoolState { kOpen = 1, kCordoned, kClosed };
enum class Obstacle { kNone, kRoom, kQuota, kTurn, kPeers, kName };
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
  std::uint64_t created_unix_ms = 0;  // For operators.
};

struct Lease {
  bool granted() const { return slab != SlabId{}; }
  bool named() const {
    return (kind >= Kind::kBuffer && kind <= Kind::kManual) || kind == Kind::kVersion;
  }
  Name full_name() const { return {pool, tenant, name, space}; }
  // Whether `hold` is its creator's.
  bool IsWriters(const Holder& hold) const { return holder && holder->session == hold.session; }
  // It is only room, and has no slab.
  bool is_room() const {
    return kind == Kind::kClaim || kind == Kind::kRegion || kind == Kind::kPromise;
  }
  // Publishing is itself a hold.
  bool held_by_ttl() const { return published && kind != Kind::kHandoff; }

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

  // Its place in the order of arrival: the id of the request, or of its gang's last. Whatever a
  // group's rank adds to its slabs takes their place, and their `extra`.
  LeaseId place{};
  bool extra = false;  // It passed the first in line only because its process held something else.
  bool leaving = false;  // Its holder is giving all its room up, so that may be promised.
  PoolId parked_from{};  // Of Kind::kParked.

  // These are of the request.
  bool from_holder = false;  // Its process held something in the pool.
  bool grows = false;        // So did its rank of its group.
  bool drawn = false;        // A promise has paid for it.
  bool gradual = false;      // A promise that may be of room that is leaving.
  std::int32_t priority = 0;
  Bytes for_slab = 0;  // Of a top-up: the slab that it and a trade will pay for.
  Bytes parked = 0;    // Of a promise: what its holder will give back to the host pool.
  LeaseId into{};      // The claim that it will become a part of, if any.
  Time until;          // When its timeout ends.

  std::string name;
  std::string space;
  // Of Kind::kVersion. In a request to open, the version that is too old.
  std::optional<Version> version;
  bool draft = false;      // It takes its name only as it is published.
  bool linked = false;     // The name is taken.
  bool published = false;  // The name opens it.
  bool writable = false;   // By those who open it.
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

// Answers a request for more room for a claim, which now has it.
struct Grown {
  LeaseId request;
  Lease lease;
};

// The other answer to a request.
struct Refusal {
  LeaseId lease;
  Failure why;
};

using Effect =
    std::variant<CreateSlab, FreeSlab, Event, LeaseChanged, NewRules, Opened, Grown, Refusal>;
using Effects = std::vector<Effect>;

}  // namespace commpool::daemon
