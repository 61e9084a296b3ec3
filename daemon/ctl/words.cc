#include "daemon/ctl/words.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <ctime>
#include <iomanip>

#include "common/failure.h"

namespace commpool::daemon::ctl {

std::string Word(const google::protobuf::EnumDescriptor& type, int number) {
  if (number == 0) return "";
  const google::protobuf::EnumValueDescriptor* value = type.FindValueByNumber(number);
  if (value == nullptr) return Cat(number);
  // Every constant has the prefix of the first, which is PREFIX_UNSPECIFIED.
  const std::string word = value->name().substr(type.value(0)->name().rfind('_') + 1);
  return absl::StrReplaceAll(absl::AsciiStrToLower(word), {{"_", "-"}});
}

std::string ShortName(const std::string& pool) { return pool.substr(0, 12); }

std::string Count(std::size_t number, const std::string& noun) {
  return Cat(number, " ", noun, number == 1 ? "" : "s");
}

std::string Roughly(const google::protobuf::Duration& duration) {
  const auto pair = [](std::int64_t small, int base, char large_unit, char small_unit) {
    return Cat(small / base, large_unit, std::setfill('0'), std::setw(2), small % base, small_unit);
  };
  const std::int64_t seconds = duration.seconds();
  if (seconds < 60) return Cat(seconds, "s");
  if (seconds < 3600) return pair(seconds, 60, 'm', 's');
  if (seconds < 86400) return pair(seconds / 60, 60, 'h', 'm');
  return pair(seconds / 3600, 24, 'd', 'h');
}

std::string Precisely(const google::protobuf::Duration& duration) {
  return Cat(duration.seconds(), ".", std::setfill('0'), std::setw(2),
             duration.nanos() / 10'000'000, "s");
}

std::string LocalTime(const google::protobuf::Timestamp& time) {
  const std::time_t seconds = time.seconds();
  std::tm local{};
  ::localtime_r(&seconds, &local);
  return Cat(std::put_time(&local, "%F %T."), std::setfill('0'), std::setw(3),
             time.nanos() / 1'000'000);
}

std::string StateOf(const v1::Region& region) {
  if (region.lazy_bytes() > 0) return "lazy";
  return region.suspended() ? "suspended" : "resident";
}

std::string Copied(const v1::Region& region) {
  return region.has_last_switch() ? FormatBytes(region.last_switch().copied_bytes()) : "";
}

std::string WaitTime(const v1::Region& region) {
  return region.has_last_switch() ? Precisely(region.last_switch().wait_time()) : "";
}

std::string CopyTime(const v1::Region& region) {
  return region.has_last_switch() ? Precisely(region.last_switch().copy_time()) : "";
}

std::string AgeOf(const v1::Lease& version) {
  google::protobuf::Duration age;
  age.set_seconds(
      std::max<std::int64_t>(0, std::time(nullptr) - version.version().create_time().seconds()));
  return Roughly(age);
}

std::string StateOf(const v1::Lease& version) {
  if (version.version().draft()) return "draft";
  return version.published() ? "latest" : "older";
}

std::string ReadersOf(const v1::Lease& version) {
  const auto& pids = version.version().reader_pids();
  return Join({pids.begin(), pids.end()});
}

std::vector<std::int32_t> Pids(const v1::Lease& lease) {
  std::vector<std::int32_t> pids;
  for (const v1::Holder& holder : lease.holders()) pids.push_back(holder.pid());
  return pids;
}

std::string Join(const std::vector<std::int32_t>& pids) {
  return absl::StrJoin(
      pids, ",", [](std::string* out, std::int32_t pid) { *out += pid != 0 ? Cat(pid) : "?"; });
}

std::string RankOf(std::uint32_t rank, std::uint32_t group_size) {
  return group_size > 0 ? Cat(rank, "/", group_size) : "";
}

}  // namespace commpool::daemon::ctl
