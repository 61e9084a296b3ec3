#include "daemon/session/from_proto.h"

#include <algorithm>

#include "daemon/base/text.h"

namespace commpool::daemon {

std::vector<SlabReturn> FromProto(const google::protobuf::RepeatedPtrField<v1::SlabReturn>& slabs) {
  std::vector<SlabReturn> returns;
  returns.reserve(slabs.size());
  for (const v1::SlabReturn& slab : slabs) {
    returns.push_back({LeaseId{slab.lease_id()}, slab.unclean()});
  }
  return returns;
}

GroupLabel FromProto(const v1::GroupLabel& group, const std::string& job) {
  CheckLabel("the group's name", group.name());
  CheckLabel("the job's name", group.job());
  const std::uint32_t size = std::max(group.size(), 1U);
  if (group.rank() >= size) {
    throw Failure(Code::kInvalidArgument, "a group of ", size, " has no rank ", group.rank());
  }
  return {group.id(), group.name(), group.job().empty() ? job : group.job(), group.rank(), size};
}

Origin FromProto(v1::SlabOrigin origin) {
  if (!v1::SlabOrigin_IsValid(origin)) {
    throw Failure(Code::kInvalidArgument, "unknown slab origin ", static_cast<int>(origin));
  }
  return origin == v1::SLAB_ORIGIN_CLIENT ? Origin::kClient : Origin::kDaemon;
}

OpenMode FromProto(v1::OpenMode mode) {
  if (!v1::OpenMode_IsValid(mode)) {
    throw Failure(Code::kInvalidArgument, "unknown open mode ", static_cast<int>(mode));
  }
  return mode == v1::OPEN_MODE_UNSPECIFIED ? OpenMode::kRead : static_cast<OpenMode>(mode);
}

Duration DurationOf(std::uint64_t milliseconds) {
  constexpr std::uint64_t kLongest = kMaxDuration / std::chrono::milliseconds(1);
  return std::chrono::milliseconds(std::min(milliseconds, kLongest));
}

std::optional<LeaseId> OptionalId(std::uint64_t id) {
  return id == 0 ? std::nullopt : std::optional(LeaseId{id});
}

std::string CheckedName(const std::string& name) {
  if (name.empty()) throw Failure(Code::kInvalidArgument, "a buffer needs a name");
  CheckLabel("the buffer's name", name);
  return name;
}

Kind FromProto(v1::ClaimUse use) {
  if (!v1::ClaimUse_IsValid(use)) {
    throw Failure(Code::kInvalidArgument, "unknown use of a claim ", static_cast<int>(use));
  }
  if (use == v1::CLAIM_USE_UNSPECIFIED) return Kind::kClaim;
  return use == v1::CLAIM_USE_REGION ? Kind::kRegion : Kind::kPromise;
}

RegionUse FromProto(const v1::RegionUse& use, PoolId pool, const std::string& job) {
  RegionUse region{FromProto(use.label(), job), pool, std::min(use.size_bytes(), kMaxSize),
                   use.suspended()};
  if (!use.has_last_switch()) return region;
  const auto duration = [](std::uint64_t count) -> Duration {
    constexpr std::uint64_t kLongest = kMaxDuration / std::chrono::microseconds(1);
    return std::chrono::microseconds(std::min(count, kLongest));
  };
  const v1::Switch& last = use.last_switch();
  region.last_switch = {last.resumed(), duration(last.wait_us()), duration(last.copy_us()),
                        std::min(last.copied_bytes(), kMaxSize)};
  return region;
}

}  // namespace commpool::daemon
