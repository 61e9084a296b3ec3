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

using enum Cell::Kind;

constexpr std::size_t kHoldersOfAPool = 5;

Row PoolRow(const v1::Pool& pool) {
  return {{"POOL", pool.name()},
          {"LIMIT", FormatBytes(pool.limit_bytes()), kNumber},
          {"LEASED", FormatBytes(pool.leased_bytes()), kNumber},
          {"DRAINING", FormatBytes(pool.draining_bytes()), kNumber},
          {"IDLE", FormatBytes(pool.idle_bytes()), kNumber},
          {"LEASES", Cat(pool.lease_count()), kNumber},
          {"WAITING", Cat(pool.waiter_count()), kNumber},
          {"STATE", Word(pool.state())},
          {"DEVICE", pool.description()}};
}

Row UserRow(const GpuUser& user) {
  const v1::CardProcess& process = user.process;
  return {{"POOL", ShortName(user.pool)},
          {"PID", Join({process.pid()}), kNumber},
          {"USER", user.user},
          {"USES", user.measured ? FormatBytes(process.used_bytes()) : "", kNumber},
          {"LEASED", FormatBytes(process.leased_bytes()), kNumber},
          {"OUTSIDE", user.measured ? FormatBytes(process.outside_bytes()) : "", kNumber},
          {"STATE", Word(process.state())},
          {"FOR", Roughly(process.duration()), kNumber},
          {"JOB", process.job()},
          {"COMMAND", process.command()}};
}

// Nothing for a card that is empty.
std::string CardLine(const v1::Card& card) {
  const std::string name = ShortName(card.pool());
  if (!card.trouble().empty())
    return Cat(name, ": only leases are known, since ", Printable(card.trouble()), "\n");
  if (card.used_bytes() == 0) return "";
  return Cat(name, ": ", FormatBytes(card.used_bytes()), " of ", FormatBytes(card.total_bytes()),
             " in use, ", FormatBytes(card.outside_bytes() + card.unexplained_bytes()),
             " of it outside any lease\n");
}

Row HolderRow(const Holding& holding) {
  const v1::Lease& lease = holding.first;
  return {{"POOL", ShortName(lease.pool())},
          {"HELD", FormatBytes(holding.reserved), kNumber},
          {"LIVE", holding.live ? FormatBytes(*holding.live) : "", kNumber},
          {"STATE", Word(holding.state)},
          {"KIND", Word(lease.kind())},
          {"PID", Join(Pids(lease)), kNumber},
          {"TENANT", lease.tenant()},
          {"JOB", lease.job()},
          {"GROUP/NAME", holding.Name()},
          {"RANK", RankOf(lease.rank(), lease.group_size()), kNumber}};
}

Row RegionRow(const v1::Region& region) {
  return {{"POOL", ShortName(region.pool())},
          {"SIZE", FormatBytes(region.size_bytes()), kNumber},
          {"PARKED", FormatBytes(region.parked_bytes()), kNumber},
          {"LAZY", FormatBytes(region.lazy_bytes()), kNumber},
          {"STATE", StateOf(region)},
          {"WAITED", WaitTime(region), kNumber},
          {"COPIED", Copied(region), kNumber},
          {"IN", CopyTime(region), kNumber},
          {"PID", Join({region.pid()}), kNumber},
          {"JOB", region.job()},
          {"REGION", region.name()}};
}

Row VersionRow(const v1::Lease& lease) {
  return {{"POOL", ShortName(lease.pool())},
          {"VERSION", Cat(lease.version().number()), kNumber},
          {"SIZE", FormatBytes(lease.size_bytes()), kNumber},
          {"AGE", AgeOf(lease), kNumber},
          {"STATE", StateOf(lease)},
          {"JOB", lease.job()},
          {"NAME", NameOf(lease)},
          {"READERS", ReadersOf(lease)}};
}

Row LeaseRow(const v1::Lease& lease) {
  return {{"ID", Cat(lease.id()), kNumber},
          {"POOL", ShortName(lease.pool())},
          {"SIZE", FormatBytes(lease.size_bytes()), kNumber},
          {"STATE", Word(lease.state())},
          {"KIND", Word(lease.kind())},
          {"PID", Join(Pids(lease)), kNumber},
          {"TENANT", lease.tenant()},
          {"JOB", lease.job()},
          {"GROUP/NAME", lease.group().empty() ? NameOf(lease) : lease.group()},
          {"RANK", RankOf(lease.rank(), lease.group_size()), kNumber},
          {"ORIGIN", Word(lease.origin())},
          {"REGISTERED", Word(lease.registration())}};
}

Row WaiterRow(const v1::Waiter& waiter) {
  const bool in_group = !waiter.group().empty();
  return {{"POOL", ShortName(waiter.pool())},
          {"WANTS", waiter.size_bytes() > 0 ? FormatBytes(waiter.size_bytes()) : "", kNumber},
          {"FOR", Word(waiter.reason())},
          {"WAITED", Roughly(waiter.waited()), kNumber},
          {"LEFT", Roughly(waiter.timeout_remaining()), kNumber},
          {"PID", Join({waiter.pid()}), kNumber},
          {"TENANT", waiter.tenant()},
          {"JOB", waiter.job()},
          {"GROUP/NAME", in_group ? waiter.group() : NameOf(waiter)},
          {"RANK", in_group ? Cat(waiter.rank()) : "", kNumber}};
}

const char* Source(bool from_config) { return from_config ? "config" : "live"; }

Row QuotaRow(const v1::Quota& quota) {
  return {{"POOL", ShortName(quota.pool())},
          {"TENANT", quota.tenant()},
          {"QUOTA", FormatBytes(quota.limit_bytes()), kNumber},
          {"USED", quota.tenant() == "*" ? "" : FormatBytes(quota.used_bytes()), kNumber},
          {"SOURCE", Source(quota.from_config())}};
}

Row ShareRow(const v1::Share& share) {
  return {{"TENANT", share.tenant()},
          {"SHARES WITH", share.other_tenant()},
          {"SOURCE", Source(share.from_config())}};
}

std::string TableOf(const auto& items, auto row_of, const char* if_none = "") {
  return items.empty() ? if_none : JoinLines(Align(items, kAnyWidth, row_of));
}

std::string HoldersTable(const Snapshot& snapshot) {
  std::vector<Row> rows;
  std::string rest;
  for (const v1::Pool& pool : snapshot.pools.pools()) {
    std::size_t seen = 0;
    Bytes left_out = 0;
    for (const Holding& holding : snapshot.holdings) {
      if (holding.first.pool() != pool.name()) continue;
      if (++seen > kHoldersOfAPool) {
        left_out += holding.reserved;
      } else {
        rows.push_back(HolderRow(holding));
      }
    }
    if (seen > kHoldersOfAPool) {
      rest += Cat("and ", seen - kHoldersOfAPool, " more in ", ShortName(pool.name()), ", with ",
                  FormatBytes(left_out), ": see commpoolctl leases\n");
    }
  }
  return JoinLines(Align(std::move(rows))) + rest;
}

}  // namespace

std::string Table(const Snapshot& snapshot) {
  const auto& regions = snapshot.regions.regions();
  std::string text = TableOf(snapshot.pools.pools(), PoolRow);
  std::string cards = TableOf(snapshot.users, UserRow);
  for (const v1::Card& card : snapshot.cards.cards()) cards += CardLine(card);
  if (!cards.empty()) text += "\nGPU processes:\n" + cards;
  if (!snapshot.holdings.empty()) text += "\nHolders:\n" + HoldersTable(snapshot);
  if (!regions.empty()) text += "\nRegions:\n" + TableOf(regions, RegionRow);
  if (!snapshot.versions.empty()) text += "\nVersions:\n" + TableOf(snapshot.versions, VersionRow);
  if (!snapshot.waiters.waiters().empty()) text += "\nWaiters:\n" + Table(snapshot.waiters);
  return text;
}

std::string Table(const v1::ListLeasesResponse& leases) {
  return TableOf(leases.leases(), LeaseRow, "no leases\n");
}

std::string Table(const v1::ListWaitersResponse& waiters) {
  if (waiters.waiters().empty()) return "no waiters\n";
  std::vector<std::string> lines = Align(waiters.waiters(), kAnyWidth, WaiterRow);
  for (int i = 0; i < waiters.waiters_size(); ++i) {
    lines[i + 1] += "\n  " + Printable(waiters.waiters(i).explanation());
  }
  return JoinLines(lines);
}

std::string Table(const v1::ListQuotasResponse& quotas) {
  return TableOf(quotas.quotas(), QuotaRow, "no quotas\n");
}

std::string Table(const v1::ListSharesResponse& shares) {
  return TableOf(shares.shares(), ShareRow, "no shares\n");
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
