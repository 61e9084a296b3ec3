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
#include "daemon/units.h"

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

// The numbers of these four are those of the enums in proto/.
enum class LeaseState { kActive = 1, kExpired, kRevoked, kDraining, kReleased };
enum class Origin { kDaemon = 1, kClient };
enum class Registration { kNone = 1, kLocal, kSymmetric };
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
};

struct GroupLabel {
  std::uint64_t id = 0;
  std::string name;
  std::string job;
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
};

struct Holder {
  SessionId session;
  int pid;
};

struct Lease {
  LeaseId id{};
  PoolId pool{};
  SlabId slab{};  // Set at the grant.
  Bytes size = 0;
  LeaseState state = LeaseState::kActive;
  std::string tenant;
  std::string name;
  // Whom it was granted to, kept while it drains. None if only its TTL holds it.
  std::optional<Holder> holder;
  GroupLabel group;
  Origin origin = Origin::kDaemon;
  bool deposited = false;
  Registration registration = Registration::kNone;
  std::vector<std::string> communicators;
  Duration ttl{};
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

// A lease has changed its state. With Cause::kGranted, this answers its request.
struct Event {
  Cause cause;
  Lease lease;
};

// The other answer to a request.
struct Refusal {
  LeaseId lease;
  Failure why;
};

using Effect = std::variant<CreateSlab, FreeSlab, Event, Refusal>;
using Effects = std::vector<Effect>;

}  // namespace commpool::daemon
