// What processes and operators ask of the ledger.
#pragma once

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
  Duration ttl{};                         // Of a buffer or a version.
  Bytes for_slab = 0;                     // Of a claim that is a top-up: see session.proto.
  std::optional<SessionId> claim_holder;  // Of `claim`, if that is not `session`.
  std::optional<LeaseId> into;            // A claim of `session` to add the room to.
  std::int32_t priority = 0;
  Bytes parked = 0;      // Of a promise.
  PoolId parked_from{};  // Of a parked chunk.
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

}  // namespace commpool::daemon
