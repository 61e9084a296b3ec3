// The fields of session.proto's requests, checked and in the ledger's types. Each throws
// kInvalidArgument for a value that cannot be right.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commpool/v1/session.pb.h"
#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

std::vector<SlabReturn> FromProto(const google::protobuf::RepeatedPtrField<v1::SlabReturn>& slabs);
GroupLabel FromProto(const v1::GroupLabel& group);
Origin FromProto(v1::SlabOrigin origin);
OpenMode FromProto(v1::OpenMode mode);
Kind FromProto(v1::ClaimUse use);
RegionUse FromProto(const v1::RegionUse& use, PoolId pool);

// At most kMaxDuration.
Duration DurationOf(std::uint64_t milliseconds);
// 0 means none.
std::optional<LeaseId> OptionalId(std::uint64_t id);
std::string CheckedName(const std::string& name);

// Has `request` draw on `source`, if that names a lease. The ledger will not find one of another
// session unless the token is that session's, and it is of the same tenant.
void SetSource(const Ledger& ledger, const v1::RoomSource& source, SessionRequest& request);

}  // namespace commpool::daemon
