// What an operator can set, in the config file or by flags.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "daemon/ledger/policy.h"
#include "daemon/ledger/tenants.h"

namespace commpool::daemon {

// In a quota, stands for each GPU on which the tenant has none by UUID.
inline constexpr std::string_view kEachGpu = "gpu";

// The texts are as typed, since a percentage means nothing until the devices are known. Each is
// known to be valid.
struct Config {
  std::string dir;  // Empty for DefaultDir().
  std::string host_limit = "50%";
  std::string gpu_limit = "90%";
  std::string lease_ttl = "10s";
  std::string warm_for = "30s";
  std::string device_nodes = "/dev";
  std::string log_level = "info";

  Limits limits;
  std::string metrics_listen;  // Empty if there are to be no metrics.
  std::map<Rules::QuotaKey, std::string> quotas;
  std::set<Rules::Share> shares;
};

// A top-level key of the file, which is also a flag.
struct Setting {
  // "--host-limit" for "host_limit".
  std::string Flag() const;

  std::string_view key;
  std::string Config::* value;
  std::string_view type;
  std::string_view help;
  // Returns the text to keep, or throws kInvalidArgument, saying what it expected.
  std::string (*check)(std::string_view text);
};

std::span<const Setting> Settings();

// A size or a percentage, checked in the same way.
std::string CheckedLimit(std::string_view text);

}  // namespace commpool::daemon
