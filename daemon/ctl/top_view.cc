#include "daemon/ctl/top_view.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "common/failure.h"
#include "daemon/ctl/table.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

using enum Cell::Kind;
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

constexpr std::array<Segment, 5> kSegments = {{{'|', "slabs", Style::kGood},
                                               {'=', "claims", Style::kClaim},
                                               {'!', "draining", Style::kAlarm},
                                               {'.', "idle", Style::kIdle},
                                               {'#', "unleased", Style::kWarning}}};

ScreenLine Bar(const v1::Pool& pool, Bytes outside, std::size_t cells) {
  const Bytes others = std::min(pool.leased_bytes(), pool.claimed_bytes() + pool.draining_bytes());
  const std::array<Bytes, kSegments.size()> parts = {pool.leased_bytes() - others,
                                                     pool.claimed_bytes(), pool.draining_bytes(),
                                                     pool.idle_bytes(), outside};
  // A limit that was lowered can be below what is held.
  const Bytes whole =
      std::max({pool.limit_bytes(), pool.leased_bytes() + pool.idle_bytes() + outside, Bytes{1}});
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

Row PoolFigures(const v1::Pool& pool) {
  return {{"LEASED", Compact(pool.leased_bytes()), kNumber},
          {"LIMIT", Compact(pool.limit_bytes()), kNumber},
          {"USE", Percent(pool.leased_bytes(), pool.limit_bytes()), kNumber},
          {"STATE", Word(pool.state())}};
}

void AddPools(const Snapshot& snapshot, std::size_t width, Lines& lines) {
  const v1::ListPoolsResponse& pools = snapshot.pools;
  if (pools.pools().empty()) return;
  std::size_t name_width = Width("POOL");
  for (const v1::Pool& pool : pools.pools()) {
    name_width = std::max(name_width, ShortName(pool.name()).size());
  }
  const std::vector<std::string> right = Align(pools.pools(), kAnyWidth, PoolFigures);
  std::size_t taken = 0;
  for (const std::string& text : right) taken = std::max(taken, name_width + 4 + Width(text));
  const std::size_t cells = std::max(width, taken + 4) - taken;

  const auto pad = [](const std::string& text, std::size_t to) {
    const std::string clipped = Clip(text, to);
    return clipped + std::string(to - Width(clipped) + 1, ' ');
  };
  std::string legend;
  for (const Segment& part : kSegments) legend += Cat(" ", part.mark, part.name);
  lines.push_back({{pad("POOL", name_width) + pad(legend, cells + 2) + right[0], Style::kTitle}});
  for (int i = 0; i < pools.pools_size(); ++i) {
    const v1::Pool& pool = pools.pools(i);
    const auto& cards = snapshot.cards.cards();
    const auto card = std::ranges::find(cards, pool.name(), &v1::Card::pool);
    ScreenLine line = Bar(pool, card == cards.end() ? 0 : card->outside_bytes(), cells);
    line.insert(line.begin(), {pad(ShortName(pool.name()), name_width)});
    const bool open = pool.state() == v1::POOL_STATE_OPEN;
    line.push_back({" " + right[i + 1], open ? Style::kPlain : Style::kWarning});
    lines.push_back(std::move(line));
  }
}

Row UserCells(const GpuUser& user) {
  const v1::CardProcess& process = user.process;
  return {{"PROCESS", process.job().empty() ? process.command() : process.job(), kLabel},
          {"PID", Join({process.pid()}), kNumber},
          {"USER", user.user, kLabel},
          {"POOL", ShortName(user.pool)},
          {"USES", user.measured ? Compact(process.used_bytes()) : "", kNumber},
          {"LEASED", Compact(process.leased_bytes()), kNumber},
          {"STATE", Word(process.state())},
          {"FOR", Roughly(process.duration()), kNumber}};
}

Row WaiterCells(const v1::Waiter& waiter) {
  return {{"WAITER", waiter.job(), kLabel},
          {"PID", Join({waiter.pid()}), kNumber},
          {"POOL", ShortName(waiter.pool())},
          {"WANTS", waiter.size_bytes() > 0 ? Compact(waiter.size_bytes()) : "", kNumber},
          {"FOR", Word(waiter.reason())},
          {"WAITED", Roughly(waiter.waited()), kNumber},
          {"LEFT", Roughly(waiter.timeout_remaining()), kNumber},
          {"TENANT", waiter.tenant(), kLabel}};
}

Row HolderCells(const Holding& holding) {
  const v1::Lease& lease = holding.first;
  const std::string name = holding.Name();
  return {{"HOLDER", lease.job(), kLabel},
          {"GROUP", name.empty() ? Cat("(", Word(lease.kind()), ")") : name, kLabel},
          {"RANK", RankOf(lease.rank(), lease.group_size()), kNumber},
          {"PID", FirstPid(lease), kNumber},
          {"POOL", ShortName(lease.pool())},
          {"LIVE", holding.live ? Compact(*holding.live) : "", kNumber},
          {"RESERVED", Compact(holding.reserved), kNumber},
          {"TENANT", lease.tenant(), kLabel}};
}

Row RegionCells(const v1::Region& region) {
  return {{"REGION", region.name(), kLabel},
          {"PID", Join({region.pid()}), kNumber},
          {"POOL", ShortName(region.pool())},
          {"SIZE", Compact(region.size_bytes()), kNumber},
          {"PARKED", Compact(region.parked_bytes()), kNumber},
          {"STATE", StateOf(region)},
          {"WAIT", WaitTime(region), kNumber},
          {"COPY", CopyTime(region), kNumber}};
}

Row VersionCells(const v1::Lease& lease) {
  return {{"PUBLISHED", NameOf(lease), kLabel},
          {"VERSION", Cat(lease.version().number()), kNumber},
          {"POOL", ShortName(lease.pool())},
          {"SIZE", Compact(lease.size_bytes()), kNumber},
          {"AGE", AgeOf(lease), kNumber},
          {"STATE", StateOf(lease)},
          {"READERS", Cat(lease.version().reader_pids_size()), kNumber},
          {"JOB", lease.job(), kLabel}};
}

Row LeaseCells(const v1::Lease& lease) {
  return {{"LEASE", Cat(lease.id())},
          {"POOL", ShortName(lease.pool())},
          {"SIZE", Compact(lease.size_bytes()), kNumber},
          {"STATE", Word(lease.state())},
          {"KIND", Word(lease.kind())},
          {"ORIGIN", Word(lease.origin())},
          {"REGISTERED", Word(lease.registration())},
          {"PID", FirstPid(lease), kNumber},
          {"NAME", lease.group().empty() ? NameOf(lease) : lease.group(), kLabel}};
}

// Adds a section, unless there are no items. `show(item, text)` adds the lines of one.
void AddSection(const auto& items, auto cells_of, std::size_t width, Lines& lines, auto show) {
  const std::vector<std::string> table = Align(items, width, cells_of);
  if (table.empty()) return;
  lines.emplace_back();
  lines.push_back({{table.front(), Style::kTitle}});
  auto text = table.begin();
  for (const auto& item : items) show(item, *++text);
}

void AddSections(const Snapshot& snapshot, std::size_t width, Lines& lines) {
  const auto plain = [&](const auto&, const std::string& text) { lines.push_back({{text}}); };
  const auto waiting = [&](const v1::Waiter& waiter, const std::string& text) {
    lines.push_back({{text, Style::kWarning}});
    for (const std::string& why : Wrap(waiter.explanation(), 2, width)) lines.push_back({{why}});
  };
  const auto holding = [&](const Holding& each, const std::string& text) {
    lines.push_back({{text, StyleOf(each.state)}});
  };
  const auto lease = [&](const v1::Lease& each, const std::string& text) {
    lines.push_back({{text, StyleOf(each.state())}});
  };
  AddPools(snapshot, width, lines);
  AddSection(snapshot.users, UserCells, width, lines, plain);
  AddSection(snapshot.waiters.waiters(), WaiterCells, width, lines, waiting);
  AddSection(snapshot.holdings, HolderCells, width, lines, holding);
  AddSection(snapshot.regions.regions(), RegionCells, width, lines, plain);
  AddSection(snapshot.versions, VersionCells, width, lines, plain);
  AddSection(snapshot.leases.leases(), LeaseCells, width, lines, lease);
}

}  // namespace

View Compose(const Snapshot& snapshot, std::size_t width) {
  const v1::Daemon& daemon = snapshot.daemon;
  google::protobuf::Duration uptime;
  uptime.set_seconds(std::max<std::int64_t>(0, std::time(nullptr) - daemon.start_time().seconds()));
  const int waiting = snapshot.waiters.waiters_size();
  View view{.heading = {{Clip(Cat("commpoold ", daemon.version(), ", up ", Roughly(uptime), ": ",
                                  Count(daemon.session_count(), "session"), ", ",
                                  Count(snapshot.leases.leases_size(), "lease"), ", "),
                              width)},
                        {Cat(waiting, " waiting"), waiting > 0 ? Style::kWarning : Style::kPlain}}};
  AddSections(snapshot, width, view.body);
  return view;
}

View ComposeTrouble(const std::string& message, std::size_t width) {
  View view{.heading = {{"No answer from commpoold. Trying again.", Style::kAlarm}}};
  for (const std::string& text : Wrap(message, 0, width)) view.body.push_back({{text}});
  return view;
}

}  // namespace commpool::daemon::ctl
