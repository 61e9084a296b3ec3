// The words in which the library deals with the daemon.
#pragma once

#include <cstdint>
#include <string>

#include "common/bytes.h"

namespace commpool::client {

enum class LeaseId : std::uint64_t {};

enum class Origin { kDaemon, kClient };

// The numbers are those of commpool_registration and of session.proto.
enum class Mode { kNone = 1, kLocal = 2, kSymmetric = 3 };

// The numbers are those of session.proto.
enum class OpenMode { kRead = 1, kAttach, kReceive };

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

// What a claim is for, beyond its size.
struct ClaimTerms {
  Gang gang;
  Bytes for_slab = 0;  // Of a top-up: see session.proto.
};

struct PoolInfo {
  std::string name;
  Bytes granularity = 0;
  Bytes limit = 0;
};

struct SlabReturn {
  LeaseId lease;
  bool unclean;
};

struct GroupUse {
  std::uint64_t group_id;
  int rank;
  Bytes live;
  Bytes peak_live;
};

}  // namespace commpool::client
