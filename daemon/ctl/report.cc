#include "daemon/ctl/report.h"

#include <iomanip>
#include <iostream>

#include "common/bytes.h"
#include "common/failure.h"
#include "daemon/base/text.h"
#include "daemon/ctl/table.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

using enum Column::Kind;

constexpr std::size_t kHoldersOfAPool = 5;

std::string PoolsTable(const v1::ListPoolsResponse& pools) {
  std::vector<Row> rows;
  for (const v1::Pool& pool : pools.pools()) {
    rows.push_back({pool.name(), FormatBytes(pool.limit_bytes()), FormatBytes(pool.leased_bytes()),
                    FormatBytes(pool.draining_bytes()), FormatBytes(pool.idle_bytes()),
                    Cat(pool.lease_count()), Cat(pool.waiter_count()), Word(pool.state()),
                    pool.description()});
  }
  return JoinLines(Align({{"POOL"},
                          {"LIMIT", kNumber},
                          {"LEASED", kNumber},
                          {"DRAINING", kNumber},
                          {"IDLE", kNumber},
                          {"LEASES", kNumber},
                          {"WAITING", kNumber},
                          {"STATE"},
                          {"DEVICE"}},
                         std::move(rows)));
}

std::string HoldersTable(const Snapshot& snapshot) {
  std::vector<Row> rows;
  std::string rest;
  for (const v1::Pool& pool : snapshot.pools.pools()) {
    std::size_t seen = 0;
    Bytes left_out = 0;
    for (const Holding& holding : snapshot.holdings) {
      const v1::Lease& lease = holding.first;
      if (lease.pool() != pool.name()) continue;
      if (++seen > kHoldersOfAPool) {
        left_out += holding.reserved;
        continue;
      }
      rows.push_back({ShortName(lease.pool()), FormatBytes(holding.reserved),
                      holding.live ? FormatBytes(*holding.live) : "", Word(holding.state),
                      Word(lease.kind()), Join(Pids(lease)), lease.tenant(), lease.job(),
                      holding.Name(), RankOf(lease.rank(), lease.group_size())});
    }
    if (seen > kHoldersOfAPool) {
      rest += Cat("and ", seen - kHoldersOfAPool, " more in ", ShortName(pool.name()), ", with ",
                  FormatBytes(left_out), ": see commpoolctl leases\n");
    }
  }
  return JoinLines(Align({{"POOL"},
                          {"HELD", kNumber},
                          {"LIVE", kNumber},
                          {"STATE"},
                          {"KIND"},
                          {"PID", kNumber},
                          {"TENANT"},
                          {"JOB"},
                          {"GROUP/NAME"},
                          {"RANK", kNumber}},
                         std::move(rows))) +
         rest;
}

std::string RegionsTable(const v1::ListRegionsResponse& regions) {
  std::vector<Row> rows;
  for (const v1::Region& region : regions.regions()) {
    rows.push_back({ShortName(region.pool()), FormatBytes(region.size_bytes()),
                    FormatBytes(region.parked_bytes()),
                    region.suspended() ? "suspended" : "resident", WaitTime(region),
                    CopyTime(region), Join({region.pid()}), region.job(), region.name()});
  }
  return JoinLines(Align({{"POOL"},
                          {"SIZE", kNumber},
                          {"PARKED", kNumber},
                          {"STATE"},
                          {"WAITED", kNumber},
                          {"COPIED IN", kNumber},
                          {"PID", kNumber},
                          {"JOB"},
                          {"REGION"}},
                         std::move(rows)));
}

std::string VersionsTable(const std::vector<v1::Lease>& versions) {
  std::vector<Row> rows;
  rows.reserve(versions.size());
  for (const v1::Lease& lease : versions) {
    rows.push_back({ShortName(lease.pool()), Cat(lease.version().number()),
                    FormatBytes(lease.size_bytes()), AgeOf(lease), StateOf(lease), lease.job(),
                    NameOf(lease), ReadersOf(lease)});
  }
  return JoinLines(Align({{"POOL"},
                          {"VERSION", kNumber},
                          {"SIZE", kNumber},
                          {"AGE", kNumber},
                          {"STATE"},
                          {"JOB"},
                          {"NAME"},
                          {"READERS"}},
                         std::move(rows)));
}

const char* Source(bool from_config) { return from_config ? "config" : "live"; }

}  // namespace

std::string Table(const Snapshot& snapshot) {
  std::string text = PoolsTable(snapshot.pools);
  if (!snapshot.holdings.empty()) text += "\nHolders:\n" + HoldersTable(snapshot);
  if (!snapshot.regions.regions().empty()) text += "\nRegions:\n" + RegionsTable(snapshot.regions);
  if (!snapshot.versions.empty()) text += "\nVersions:\n" + VersionsTable(snapshot.versions);
  if (!snapshot.waiters.waiters().empty()) text += "\nWaiters:\n" + Table(snapshot.waiters);
  return text;
}

std::string Table(const v1::ListLeasesResponse& leases) {
  if (leases.leases().empty()) return "no leases\n";
  std::vector<Row> rows;
  for (const v1::Lease& lease : leases.leases()) {
    rows.push_back({Cat(lease.id()), ShortName(lease.pool()), FormatBytes(lease.size_bytes()),
                    Word(lease.state()), Word(lease.kind()), Join(Pids(lease)), lease.tenant(),
                    lease.job(), lease.group().empty() ? NameOf(lease) : lease.group(),
                    RankOf(lease.rank(), lease.group_size()), Word(lease.origin()),
                    Word(lease.registration())});
  }
  return JoinLines(Align({{"ID", kNumber},
                          {"POOL"},
                          {"SIZE", kNumber},
                          {"STATE"},
                          {"KIND"},
                          {"PID", kNumber},
                          {"TENANT"},
                          {"JOB"},
                          {"GROUP/NAME"},
                          {"RANK", kNumber},
                          {"ORIGIN"},
                          {"REGISTERED"}},
                         std::move(rows)));
}

std::string Table(const v1::ListWaitersResponse& waiters) {
  if (waiters.waiters().empty()) return "no waiters\n";
  std::vector<Row> rows;
  for (const v1::Waiter& waiter : waiters.waiters()) {
    const bool in_group = !waiter.group().empty();
    rows.push_back(
        {ShortName(waiter.pool()), waiter.size_bytes() > 0 ? FormatBytes(waiter.size_bytes()) : "",
         Word(waiter.reason()), Roughly(waiter.waited()), Roughly(waiter.timeout_remaining()),
         Join({waiter.pid()}), waiter.tenant(), waiter.job(),
         in_group ? waiter.group() : NameOf(waiter), in_group ? Cat(waiter.rank()) : ""});
  }
  const std::vector<std::string> lines = Align({{"POOL"},
                                                {"WANTS", kNumber},
                                                {"FOR"},
                                                {"WAITED", kNumber},
                                                {"LEFT", kNumber},
                                                {"PID", kNumber},
                                                {"TENANT"},
                                                {"JOB"},
                                                {"GROUP/NAME"},
                                                {"RANK", kNumber}},
                                               std::move(rows));
  std::string text = lines.front() + "\n";
  for (int i = 0; i < waiters.waiters_size(); ++i) {
    text += Cat(lines[i + 1], "\n  ", Printable(waiters.waiters(i).explanation()), "\n");
  }
  return text;
}

std::string Table(const v1::ListQuotasResponse& quotas) {
  if (quotas.quotas().empty()) return "no quotas\n";
  std::vector<Row> rows;
  for (const v1::Quota& quota : quotas.quotas()) {
    rows.push_back({ShortName(quota.pool()), quota.tenant(), FormatBytes(quota.limit_bytes()),
                    quota.tenant() == "*" ? "" : FormatBytes(quota.used_bytes()),
                    Source(quota.from_config())});
  }
  return JoinLines(Align({{"POOL"}, {"TENANT"}, {"QUOTA", kNumber}, {"USED", kNumber}, {"SOURCE"}},
                         std::move(rows)));
}

std::string Table(const v1::ListSharesResponse& shares) {
  if (shares.shares().empty()) return "no shares\n";
  std::vector<Row> rows;
  for (const v1::Share& share : shares.shares()) {
    rows.push_back({share.tenant(), share.other_tenant(), Source(share.from_config())});
  }
  return JoinLines(Align({{"TENANT"}, {"SHARES WITH"}, {"SOURCE"}}, std::move(rows)));
}

std::string Line(const v1::Event& event) {
  const v1::Lease& lease = event.lease();
  std::string line = Cat(LocalTime(event.event_time()), " lease ", lease.id(), " ",
                         Word(lease.state()), " (", Word(event.cause()),
                         "): ", FormatBytes(lease.size_bytes()), " in ", ShortName(lease.pool()));
  const auto add = [&line](const char* key, const std::string& value) {
    if (!value.empty()) line += Cat(" ", key, "=", Printable(value));
  };
  // With its quotes escaped, a label cannot pass for further fields.
  const auto label = [](const std::string& text) {
    return text.empty() ? "" : Cat(std::quoted(text));
  };
  add("kind", Word(lease.kind()));
  add("pid", Join(Pids(lease)));
  add("tenant", label(lease.tenant()));
  add("job", label(lease.job()));
  add("group", label(lease.group()));
  add("rank", RankOf(lease.rank(), lease.group_size()));
  add("name", label(NameOf(lease)));
  if (lease.has_version()) add("version", Cat(lease.version().number()));
  return line + "\n";
}

void Complain(const std::string& message) {
  std::cerr << "commpoolctl: " << Printable(message) << "\n";
}

}  // namespace commpool::daemon::ctl
