// The words in which the library deals with the daemon.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/src/base/timeouts.h"
#include "common/bytes.h"

namespace commpool::client {

// The daemon's number for a lease.
enum class LeaseId : std::uint64_t {};
// This process's number for a hold on one. It has its own, because a daemon that has lost its
// record gives out the old ids again.
enum class HoldId : std::uint64_t {};

enum class Origin { kDaemon, kClient };

// The numbers are those of commpool_registration and of session.proto.
enum class Mode { kNone = 1, kLocal = 2, kSymmetric = 3 };

// The numbers are those of session.proto.
enum class OpenMode { kRead = 1, kAttach, kReceive, kFetch };

// What a session tells the daemon of itself. Either may be empty.
struct Identity {
  std::string space;  // The namespace of its names.
  std::string job;
};

struct GroupLabel {
  std::uint64_t id = 0;
  std::string name;
  std::string job;
  int rank = 0;
  int size = 1;
};

// The ranks of a group that ask one daemon for room together.
struct Gang {
  int size = 1;
  std::uint64_t ticket = 0;
};

// The numbers are those of session.proto.
enum class ClaimUse { kPlain, kRegion, kPromise };

class Hold;

// See Departure in session.proto.
struct Departure {
  std::string gpu;
  Bytes leaving = 0;
  Bytes lead = 0;
  bool asked = false;
};

// What a claim's holder is doing with it. See ResizeClaim in session.proto.
struct ClaimState {
  Bytes leaving = 0;
  bool lazy = false;
};

// What a claim is for, beyond its size. See ClaimRoom in session.proto.
struct ClaimTerms {
  Gang gang;
  Bytes for_slab = 0;
  ClaimUse use = ClaimUse::kPlain;
  std::int32_t priority = 0;
  Bytes parked = 0;
  const Hold* source = nullptr;  // A claim or a promise to draw on. It may be another session's.
  bool at_once = false;          // The call's timeout is only for the daemon, and not for room.
  std::optional<Departure> departure;
  std::vector<std::uint64_t> lazy_regions;
  bool whole = false;
  bool sole = false;
};

// As in session.proto.
struct Demand {
  bool wanted = false;
  Bytes returning = 0;
  Bytes asked = 0;
  std::string pool;
};

struct PoolInfo {
  std::string name;
  Bytes granularity = 0;
  Bytes limit = 0;
  Bytes taken = 0;  // How much of the limit this session could not get just now.
};

struct SlabReturn {
  LeaseId lease;
  bool unclean;
};

// The session keeps slabs mapped, and lets go of them when it is asked to.
struct KeepsSlabs {};

struct GroupUse {
  std::uint64_t group_id;
  int rank;
  Bytes live;
  Bytes peak_live;
};

struct Switch {
  bool resumed = false;
  Seconds wait{};
  Seconds copy{};
  Bytes copied = 0;
};

struct RegionUse {
  GroupLabel label;
  std::string pool;
  Bytes size = 0;
  bool suspended = false;
  std::optional<Switch> last_switch;
  bool switch_is_new = false;
};

}  // namespace commpool::client
