// What processes and operators ask of the ledger.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// The ranks of one group that ask this daemon together.
struct Gang {
  std::uint32_t size = 1;
  std::uint64_t ticket = 0;
};

struct SlabReturn {
  LeaseId lease;
  bool unclean = false;
};

// As in session.proto.
struct Departure {
  PoolId gpu;
  Bytes leaving = 0;
  Bytes lead = 0;
  bool asked = false;
};

// A process asks for a lease of any kind but Kind::kManual.
struct SessionRequest {
  SessionId session;
  PoolId pool;
  Bytes size;
  GroupLabel group;
  Origin origin = Origin::kDaemon;
  Duration timeout{};
  std::vector<SlabReturn> trade;  // Holds to end first. Their room goes to this request.
  Kind kind = Kind::kGroup;
  std::optional<LeaseId> claim;  // One to shrink first. Its room goes to this request.
  Gang gang;                     // Of a claim.
  std::string name;              // Of a buffer, a version or a hand-off.
  std::string space;
  std::optional<Version> version;
  Duration ttl{};      // Of a buffer or a version.
  Bytes for_slab = 0;  // Of a claim that is a top-up: see session.proto.
  // The token of the session that holds `claim`, which may then be another of the same tenant.
  std::optional<std::uint64_t> claim_token;
  std::int32_t priority = 0;
  Bytes parked = 0;        // Of a promise.
  PoolId parked_from{};    // Of a parked chunk.
  bool only_idle = false;  // If no warm slab would do for the chunk, the answer is Done.
  Duration idle_wait{};    // How long the chunk waits for a warm slab.
  // These are of a promise, and as in session.proto.
  std::optional<Departure> departure;
  std::vector<std::uint64_t> lazy_regions;
  bool whole = false;
  bool sole = false;
};

// A process gives its claim a new size. The fields are as in SessionRequest and session.proto.
struct ResizeRequest {
  SessionId session;
  LeaseId lease;
  Bytes size;
  bool leaving = false;
  Duration timeout{};
  std::optional<LeaseId> claim;
  std::optional<std::uint64_t> claim_token;
  Bytes staying = 0;
  bool lazy = false;
};

// An operator asks for a lease that its TTL holds.
struct OperatorRequest {
  PoolId pool;
  Bytes size;
  std::string tenant;
  std::string name;
  Duration ttl;
  std::string space;
};

// A process asks for a hold on a named lease.
struct OpenRequest {
  SessionId session;
  PoolId pool;
  std::string name;
  OpenMode mode = OpenMode::kRead;
  Duration timeout{};
  std::string space;
  std::optional<Version> newer_than;
  std::uint64_t after = 0;  // The stamp of a version that will not do.
  bool keeps_mapping = false;
};

// A request for room, as the ledger keeps it until it is answered.
struct RoomRequest {
  // What the caller wants: for a top-up that is the slab, and not the claim.
  Bytes wanted() const { return std::max(lease.size + kept, for_slab); }
  // Whether it is for the region of this lazy claim.
  bool Keeps(const Lease& claim) const {
    return claim.pool == lease.pool && claim.tenant == lease.tenant &&
           std::ranges::count(lazy_regions, claim.group.id) > 0;
  }

  Lease lease;  // As it will be granted. Its id is the request's.
  std::int32_t priority = 0;
  Bytes for_slab = 0;        // Of a top-up: the slab that it and a trade will pay for.
  Bytes parked = 0;          // Of a promise: what its holder will give back to the host pool.
  LeaseId into{};            // The claim that it will become a part of, if any.
  Time until;                // When its timeout ends.
  bool gradual = false;      // A promise that may be of room that is leaving.
  bool from_holder = false;  // Its process held something in the pool.
  bool grows = false;        // So did its rank of its group.
  bool patient = false;      // It has a timeout.
  bool drawn = false;        // A promise has paid for it.
  LeaseId source{};          // That promise.
  Time idle_until;           // Until then it takes only a warm slab.
  std::optional<Departure> departure;

  // With either of these, the size of its lease follows what its process holds while it waits.
  std::vector<std::uint64_t> lazy_regions;
  bool whole = false;
  Bytes total = 0;  // What was asked for.
  Bytes kept = 0;   // Of that, what it has in lazy claims.

  std::optional<Time> asked_since;  // Its session is to give up lazy room for an earlier waiter.
  int times_stuck = 0;
  Time in_vain_until;  // A stuck lender has passed it, so no holder should stop for it.
};

}  // namespace commpool::daemon
