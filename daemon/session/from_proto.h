// The fields of session.proto's requests, checked and in the ledger's types. Each throws
// kInvalidArgument for a value that cannot be right.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commpool/v1/session.pb.h"
#include "daemon/ledger/session_table.h"

namespace commpool::daemon {

std::vector<SlabReturn> FromProto(const google::protobuf::RepeatedPtrField<v1::SlabReturn>& slabs);
// A label that names no job gets `job`, which is the session's.
GroupLabel FromProto(const v1::GroupLabel& group, const std::string& job);
Origin FromProto(v1::SlabOrigin origin);
OpenMode FromProto(v1::OpenMode mode);
Kind FromProto(v1::ClaimUse use);
RegionUse FromProto(const v1::RegionUse& use, PoolId pool, const std::string& job);

// At most kMaxDuration.
Duration DurationOf(std::uint64_t milliseconds);
// 0 means none.
std::optional<LeaseId> OptionalId(std::uint64_t id);
std::string CheckedName(const std::string& name);

}  // namespace commpool::daemon
