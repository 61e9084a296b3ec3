// The short forms in which commpoolctl prints the API's values, and reads them back.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "commpool/v1/allocator.pb.h"

namespace commpool::daemon::ctl {

// "holder-died" for EVENT_CAUSE_HOLDER_DIED. Empty for 0; the number if this build has no name.
std::string Word(const google::protobuf::EnumDescriptor& type, int number);

template <typename Enum>
std::string Word(Enum value) {
  return Word(*google::protobuf::GetEnumDescriptor<Enum>(), value);
}

// The value that Word() prints as `word`, or 0.
template <typename Enum>
Enum FromWord(const std::string& word) {
  const google::protobuf::EnumDescriptor& type = *google::protobuf::GetEnumDescriptor<Enum>();
  for (int i = 0; i < type.value_count(); ++i) {
    const auto value = static_cast<Enum>(type.value(i)->number());
    if (Word(value) == word) return value;
  }
  return Enum{};
}

// "GPU-5f3a81c2": enough of a UUID to tell a node's GPUs apart.
std::string ShortName(const std::string& pool);

// "1 lease", "2 leases".
std::string Count(std::size_t number, const std::string& noun);

// "4s", "3m05s", "2h10m", "3d04h".
std::string Roughly(const google::protobuf::Duration& duration);

// "0.25s", "12.40s".
std::string Precisely(const google::protobuf::Duration& duration);

// "2026-03-01 02:14:07.250", in the local time zone.
std::string LocalTime(const google::protobuf::Timestamp& time);

// "rollout (pid 4121)", "pid 4121" or "policy". Of an entry of the history, or of a blocker.
std::string WhoIs(const auto& who) {
  const std::string& label = who.pid() == 0 && !who.name().empty() ? who.name() : who.job();
  if (who.pid() == 0) return label.empty() ? who.tenant() : label;
  const std::string pid = "pid " + std::to_string(who.pid());
  return label.empty() ? pid : label + " (" + pid + ")";
}

std::string StateOf(const v1::Region& region);

// The parts of a switch, precisely. Empty if the region has had none.
std::string Copied(const v1::Region& region);
std::string WaitTime(const v1::Region& region);
std::string CopyTime(const v1::Region& region);

// "policy", or "run-42/policy" in a namespace. Of a lease or a waiter.
std::string NameOf(const auto& named) {
  return named.namespace_().empty() ? named.name() : named.namespace_() + "/" + named.name();
}

// These are of a version. Its state is "latest", "older" or "draft".
std::string AgeOf(const v1::Lease& version);
std::string StateOf(const v1::Lease& version);
std::string ReadersOf(const v1::Lease& version);

std::vector<std::int32_t> Pids(const v1::Lease& lease);

// "4121,4122". A pid that the daemon cannot see is "?".
std::string Join(const std::vector<std::int32_t>& pids);

// "1/8". Empty outside a group.
std::string RankOf(std::uint32_t rank, std::uint32_t group_size);

}  // namespace commpool::daemon::ctl
