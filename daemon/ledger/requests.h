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
};

// A request for room, as the ledger keeps it until it is answered.
struct RoomRequest {
  // What the caller wants: for a top-up that is the slab, and not the claim.
  Bytes wanted() const { return std::max(lease.size, for_slab); }

  Lease lease;  // As it will be granted. Its id is the request's.
  std::int32_t priority = 0;
  Bytes for_slab = 0;        // Of a top-up: the slab that it and a trade will pay for.
  Bytes parked = 0;          // Of a promise: what its holder will give back to the host pool.
  LeaseId into{};            // The claim that it will become a part of, if any.
  Time until;                // When its timeout ends.
  bool gradual = false;      // A promise that may be of room that is leaving.
  bool from_holder = false;  // Its process held something in the pool.
  bool grows = false;        // So did its rank of its group.
  bool drawn = false;        // A promise has paid for it.
};

}  // namespace commpool::daemon
