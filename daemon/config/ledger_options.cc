#include "daemon/config/ledger_options.h"

#include <algorithm>

#include "daemon/base/log.h"

namespace commpool::daemon {
namespace {

// For gRPC, the driver and the sockets, and those that are kept from slabs.
constexpr int kOwnFds = 320;

Rules RulesFor(const Config& config, const std::vector<PoolSpec>& pools) {
  Rules rules{.shares = config.shares};
  for (const auto& [key, limit] : config.quotas) {
    const auto& [name, tenant] = key;
    bool used = name == kEachGpu;
    for (const PoolSpec& pool : pools) {
      const bool by_default =
          name == kEachGpu && pool.is_gpu && !config.quotas.contains({pool.name, tenant});
      if (name != pool.name && !by_default) continue;
      rules.quotas[{pool.name, tenant}] = ParseLimit(limit, pool.limit);
      used = true;
    }
    if (!used) Log(Level::kWarning, "ignoring the quota of ", tenant, ": there is no pool ", name);
  }
  return rules;
}

}  // namespace

LedgerOptions OptionsFor(const Config& config, const Devices& devices, int fds) {
  LedgerOptions options{.lease_ttl = ParseDuration(config.lease_ttl),
                        .warm_for = ParseDuration(config.warm_for),
                        .limits = config.limits};
  // What one tenant leaves is more than the daemon keeps for itself, so others still get some.
  options.limits.fds = std::max(fds - kOwnFds, fds / 2) / 3 * 2;
  for (const auto& device : devices) {
    const DeviceInfo& info = device->info();
    const Bytes limit = ParseLimit(info.is_gpu ? config.gpu_limit : config.host_limit, info.total);
    options.pools.push_back({info.name, limit, info.granularity, info.is_gpu, info.description});
    Log(limit > info.total ? Level::kWarning : Level::kInfo, "pool ", info.name, " may lease ",
        FormatBytes(limit), " of ", FormatBytes(info.total), " (", info.description, ")");
  }
  options.rules = RulesFor(config, options.pools);
  return options;
}

}  // namespace commpool::daemon
