#include "daemon/ctl/top_view.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "common/failure.h"
#include "daemon/ctl/table.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

using enum Column::Kind;
using Lines = std::vector<ScreenLine>;

// "2.4G", "300M": every cell counts at 80 columns.
std::string Compact(Bytes size) {
  const std::string text = FormatBytes(size);
  const std::size_t space = text.find(' ');
  const std::size_t point = text.find('.');
  const bool fraction_matters = point == std::string::npos || point < 3;
  return text.substr(0, fraction_matters ? space : point) + text[space + 1];
}

std::string Percent(Bytes part, Bytes whole) { return whole ? Cat(part * 100 / whole, "%") : ""; }

// "4121", or "4121+7" for a buffer with eight holders. Half a pid would be worse than none.
std::string FirstPid(const v1::Lease& lease) {
  const int others = lease.holders_size() - 1;
  if (others < 0) return "";
  return Join({lease.holders(0).pid()}) + (others > 0 ? Cat("+", others) : "");
}

Style StyleOf(v1::LeaseState state) {
  if (state == v1::LEASE_STATE_ACTIVE) return Style::kPlain;
  return state == v1::LEASE_STATE_EXPIRED ? Style::kWarning : Style::kAlarm;
}

struct Segment {
  char mark;  // So that the bar can be read without colour.
  const char* name;
  Style style;
};

constexpr std::array<Segment, 4> kSegments = {{{'|', "slabs", Style::kGood},
                                               {'=', "claims", Style::kClaim},
                                               {'!', "draining", Style::kAlarm},
                                               {'.', "idle", Style::kIdle}}};

ScreenLine Bar(const v1::Pool& pool, std::size_t cells) {
  const Bytes others = std::min(pool.leased_bytes(), pool.claimed_bytes() + pool.draining_bytes());
  const std::array<Bytes, kSegments.size()> parts = {
      pool.leased_bytes() - others, pool.claimed_bytes(), pool.draining_bytes(), pool.idle_bytes()};
  // A limit that was lowered can be below what is held.
  const Bytes whole =
      std::max({pool.limit_bytes(), pool.leased_bytes() + pool.idle_bytes(), Bytes{1}});
  ScreenLine bar = {{"["}};
  Bytes sum = 0;
  std::size_t drawn = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (parts[i] == 0) continue;
    sum += parts[i];
    const std::size_t nearest = (sum * cells + whole / 2) / whole;
    const std::size_t end = std::min(cells, std::max(nearest, drawn + 1));
    bar.push_back({std::string(end - drawn, kSegments[i].mark), kSegments[i].style});
    drawn = end;
  }
  bar.push_back({std::string(cells - drawn, ' ') + "]"});
  return bar;
}

void AddPools(const v1::ListPoolsResponse& pools, std::size_t width, Lines& lines) {
  std::vector<Row> figures;
  std::size_t name_width = Width("POOL");
  for (const v1::Pool& pool : pools.pools()) {
    name_width = std::max(name_width, ShortName(pool.name()).size());
    figures.push_back({Compact(pool.leased_bytes()), Compact(pool.limit_bytes()),
                       Percent(pool.leased_bytes(), pool.limit_bytes()), Word(pool.state())});
  }
  const std::vector<std::string> right = Align(
      {{"LEASED", kNumber}, {"LIMIT", kNumber}, {"USE", kNumber}, {"STATE"}}, std::move(figures));
  std::size_t taken = 0;
  for (const std::string& text : right) taken = std::max(taken, name_width + 4 + Width(text));
  const std::size_t cells = std::max(width, taken + 4) - taken;

  const auto pad = [](const std::string& text, std::size_t to) {
    const std::string clipped = Clip(text, to);
    return clipped + std::string(to - Width(clipped) + 1, ' ');
  };
  std::string legend;
  for (const Segment& part : kSegments)
    legend += Cat(legend.empty() ? " " : "  ", part.mark, " ", part.name);
  lines.push_back({{pad("POOL", name_width) + pad(legend, cells + 2) + right[0], Style::kTitle}});
  for (int i = 0; i < pools.pools_size(); ++i) {
    const v1::Pool& pool = pools.pools(i);
    ScreenLine line = Bar(pool, cells);
    line.insert(line.begin(), {pad(ShortName(pool.name()), name_width)});
    const bool open = pool.state() == v1::POOL_STATE_OPEN;
    line.push_back({" " + right[i + 1], open ? Style::kPlain : Style::kWarning});
    lines.push_back(std::move(line));
  }
}

// Starts a section, and returns the lines of its rows.
std::vector<std::string> Begin(const std::vector<Column>& columns, std::vector<Row> rows,
                               std::size_t width, Lines& lines) {
  if (rows.empty()) return {};
  std::vector<std::string> table = Align(columns, std::move(rows), width);
  lines.emplace_back();
  lines.push_back({{table.front(), Style::kTitle}});
  table.erase(table.begin());
  return table;
}

void AddWaiters(const v1::ListWaitersResponse& waiters, std::size_t width, Lines& lines) {
  std::vector<Row> rows;
  for (const v1::Waiter& waiter : waiters.waiters()) {
    rows.push_back({waiter.job(), Join({waiter.pid()}), ShortName(waiter.pool()),
                    waiter.size_bytes() > 0 ? Compact(waiter.size_bytes()) : "",
                    Word(waiter.reason()), Roughly(waiter.waited()),
                    Roughly(waiter.timeout_remaining()), waiter.tenant()});
  }
  const std::vector<std::string> table = Begin({{"WAITER", kLabel},
                                                {"PID", kNumber},
                                                {"POOL"},
                                                {"WANTS", kNumber},
                                                {"FOR"},
                                                {"WAITED", kNumber},
                                                {"LEFT", kNumber},
                                                {"TENANT", kLabel}},
                                               std::move(rows), width, lines);
  for (int i = 0; i < waiters.waiters_size(); ++i) {
    lines.push_back({{table[i], Style::kWarning}});
    for (const std::string& text : Wrap(waiters.waiters(i).explanation(), 2, width)) {
      lines.push_back({{text}});
    }
  }
}

void AddHolders(const std::vector<Holding>& holdings, std::size_t width, Lines& lines) {
  std::vector<Row> rows;
  for (const Holding& holding : holdings) {
    const v1::Lease& lease = holding.first;
    const std::string name = holding.Name();
    rows.push_back({lease.job(), name.empty() ? Cat("(", Word(lease.kind()), ")") : name,
                    RankOf(lease.rank(), lease.group_size()), FirstPid(lease),
                    ShortName(lease.pool()), holding.live ? Compact(*holding.live) : "",
                    Compact(holding.reserved), lease.tenant()});
  }
  const std::vector<std::string> table = Begin({{"HOLDER", kLabel},
                                                {"GROUP", kLabel},
                                                {"RANK", kNumber},
                                                {"PID", kNumber},
                                                {"POOL"},
                                                {"LIVE", kNumber},
                                                {"RESERVED", kNumber},
                                                {"TENANT", kLabel}},
                                               std::move(rows), width, lines);
  for (std::size_t i = 0; i < table.size(); ++i) {
    lines.push_back({{table[i], StyleOf(holdings[i].state)}});
  }
}

void AddRegions(const v1::ListRegionsResponse& regions, std::size_t width, Lines& lines) {
  std::vector<Row> rows;
  for (const v1::Region& region : regions.regions()) {
    rows.push_back({region.name(), Join({region.pid()}), ShortName(region.pool()),
                    Compact(region.size_bytes()), Compact(region.parked_bytes()),
                    region.suspended() ? "suspended" : "resident", WaitTime(region),
                    CopyTime(region)});
  }
  const std::vector<std::string> table = Begin({{"REGION", kLabel},
                                                {"PID", kNumber},
                                                {"POOL"},
                                                {"SIZE", kNumber},
                                                {"PARKED", kNumber},
                                                {"STATE"},
                                                {"WAIT", kNumber},
                                                {"COPY", kNumber}},
                                               std::move(rows), width, lines);
  for (const std::string& text : table) lines.push_back({{text}});
}

void AddVersions(const std::vector<v1::Lease>& versions, std::size_t width, Lines& lines) {
  std::vector<Row> rows;
  rows.reserve(versions.size());
  for (const v1::Lease& lease : versions) {
    rows.push_back({NameOf(lease), Cat(lease.version().number()), ShortName(lease.pool()),
                    Compact(lease.size_bytes()), AgeOf(lease), StateOf(lease),
                    Cat(lease.version().reader_pids_size()), lease.job()});
  }
  const std::vector<std::string> table = Begin({{"PUBLISHED", kLabel},
                                                {"VERSION", kNumber},
                                                {"POOL"},
                                                {"SIZE", kNumber},
                                                {"AGE", kNumber},
                                                {"STATE"},
                                                {"READERS", kNumber},
                                                {"JOB", kLabel}},
                                               std::move(rows), width, lines);
  for (const std::string& text : table) lines.push_back({{text}});
}

void AddLeases(const v1::ListLeasesResponse& leases, std::size_t width, Lines& lines) {
  std::vector<Row> rows;
  for (const v1::Lease& lease : leases.leases()) {
    rows.push_back({Cat(lease.id()), ShortName(lease.pool()), Compact(lease.size_bytes()),
                    Word(lease.state()), Word(lease.kind()), Word(lease.origin()),
                    Word(lease.registration()), FirstPid(lease),
                    lease.group().empty() ? NameOf(lease) : lease.group()});
  }
  const std::vector<std::string> table = Begin({{"LEASE"},
                                                {"POOL"},
                                                {"SIZE", kNumber},
                                                {"STATE"},
                                                {"KIND"},
                                                {"ORIGIN"},
                                                {"REGISTERED"},
                                                {"PID", kNumber},
                                                {"NAME", kLabel}},
                                               std::move(rows), width, lines);
  for (int i = 0; i < leases.leases_size(); ++i) {
    lines.push_back({{table[i], StyleOf(leases.leases(i).state())}});
  }
}

}  // namespace

View Compose(const v1::Daemon& daemon, const Snapshot& snapshot, std::size_t width) {
  google::protobuf::Duration uptime;
  uptime.set_seconds(std::max<std::int64_t>(0, std::time(nullptr) - daemon.start_time().seconds()));
  const int waiting = snapshot.waiters.waiters_size();
  View view{.heading = {{Clip(Cat("commpoold ", daemon.version(), ", up ", Roughly(uptime), ": ",
                                  Count(daemon.session_count(), "session"), ", ",
                                  Count(snapshot.leases.leases_size(), "lease"), ", "),
                              width)},
                        {Cat(waiting, " waiting"), waiting > 0 ? Style::kWarning : Style::kPlain}}};
  AddPools(snapshot.pools, width, view.body);
  AddWaiters(snapshot.waiters, width, view.body);
  AddHolders(snapshot.holdings, width, view.body);
  AddRegions(snapshot.regions, width, view.body);
  AddVersions(snapshot.versions, width, view.body);
  AddLeases(snapshot.leases, width, view.body);
  return view;
}

View ComposeTrouble(const std::string& message, std::size_t width) {
  View view{.heading = {{"No answer from commpoold. Trying again.", Style::kAlarm}}};
  for (const std::string& text : Wrap(message, 0, width)) view.body.push_back({{text}});
  return view;
}

}  // namespace commpool::daemon::ctl
