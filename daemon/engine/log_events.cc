#include "daemon/engine/log_events.h"

#include <iomanip>
#include <sstream>

#include "daemon/base/log.h"

namespace commpool::daemon {
namespace {

LogEntry Describe(const Event& event, const std::string& pool) {
  constexpr std::array kBecause = {"it was granted",
                                   "it was let go",
                                   "its TTL passed",
                                   "its holder's socket closed",
                                   "its holder sent a heartbeat again",
                                   "an operator revoked it",
                                   "its holder died",
                                   "its group's other ranks are gone",
                                   "its slab was lost in the restart",
                                   "it has shrunk",
                                   "it has grown",
                                   "its holder exited"};
  const Lease& lease = event.lease;
  const char* state = kStateNames.at(IndexOf(lease.state));
  const std::string pid = lease.holder && lease.holder->pid != 0 ? Cat(lease.holder->pid) : "";

  std::ostringstream line;
  line << "lease " << Number(lease.id) << " (" << FormatBytes(lease.size) << " on " << pool;
  if (lease.kind == Kind::kClaim) line << ", a claim";
  // std::quoted escapes quotes, so that a label cannot pass for the rest of the line.
  const auto label = [&line](const char* what, const std::string& text) {
    if (!text.empty()) line << ", " << what << " " << std::quoted(text);
  };
  label("tenant", lease.tenant);
  label("job", lease.group.job);
  label("group", lease.group.name);
  label("name", lease.name);
  label("namespace", lease.space);
  if (lease.version) line << ", version " << lease.version->number;
  if (!pid.empty()) line << ", pid " << pid;
  line << ") is " << state << ": " << kBecause.at(IndexOf(event.cause));

  return {std::move(line).str(),
          {{"COMMPOOL_LEASE_ID", std::to_string(Number(lease.id))},
           {"COMMPOOL_POOL", pool},
           {"COMMPOOL_KIND", lease.traits().word},
           {"COMMPOOL_STATE", state},
           {"COMMPOOL_CAUSE", kCauseNames.at(IndexOf(event.cause))},
           {"COMMPOOL_SIZE_BYTES", std::to_string(lease.size)},
           {"COMMPOOL_TENANT", lease.tenant},
           {"COMMPOOL_JOB", lease.group.job},
           {"COMMPOOL_GROUP", lease.group.name},
           {"COMMPOOL_NAME", lease.name},
           {"COMMPOOL_NAMESPACE", lease.space},
           {"COMMPOOL_PID", pid}}};
}

LogEntry Describe(const HistoryEntry& entry, const std::string& pool) {
  const Subject& who = entry.who;
  const bool waited = entry.kind == HistoryEntry::Kind::kWait;
  const std::string pid = who.pid != 0 ? Cat(who.pid) : "";
  std::ostringstream line;
  line << "a request (on " << pool;
  if (entry.size != 0) line << ", " << FormatBytes(entry.size);
  for (const auto& [what, text] :
       {std::pair("tenant", who.tenant), {"job", who.job}, {"name", who.name}}) {
    if (!text.empty()) line << ", " << what << " " << std::quoted(text);
  }
  line << (pid.empty() ? "" : ", pid ") << pid << ") was "
       << (entry.failure ? "refused" : "granted");
  if (waited) {
    const auto length = entry.Length(entry.start);
    line << " after a wait of "
         << FormatDuration(std::chrono::round<std::chrono::milliseconds>(length));
  }
  if (!entry.detail.empty()) line << ": " << entry.detail;
  return {std::move(line).str(),
          {{"COMMPOOL_REQUEST", waited ? "wait" : "refusal"},
           {"COMMPOOL_POOL", pool},
           {"COMMPOOL_SIZE_BYTES", std::to_string(entry.size)},
           {"COMMPOOL_TENANT", who.tenant},
           {"COMMPOOL_JOB", who.job},
           {"COMMPOOL_NAME", who.name},
           {"COMMPOOL_PID", pid}}};
}

}  // namespace

void LogEntryOf(const HistoryEntry& entry, const std::string& pool) {
  if (LogEnabled(Level::kInfo))
    LogLater(Level::kInfo, [entry, pool] { return Describe(entry, pool); });
}

void LogEvent(const Event& event, const std::string& pool) {
  const Lease& lease = event.lease;
  const bool resized = event.cause == Cause::kShrunk || event.cause == Cause::kGrown;
  const bool routine = lease.traits().quiet || (lease.traits().of_region && resized);
  const Level level = routine ? Level::kDebug : Level::kInfo;
  if (!LogEnabled(level)) return;
  // Without its holds and communicators, which could make a backlog of lines very large.
  Event brief{event.cause,
              {.id = lease.id,
               .size = lease.size,
               .kind = lease.kind,
               .state = lease.state,
               .tenant = lease.tenant,
               .holder = lease.holder,
               .group = lease.group,
               .name = lease.name,
               .space = lease.space,
               .version = lease.version}};
  LogLater(level, [brief = std::move(brief), pool] { return Describe(brief, pool); });
}

void LogSwitch(const RegionUse& region, const Process& process, const std::string& pool) {
  const RegionUse::Switch& last = *region.last_switch;
  Log(Level::kInfo, "region ", std::quoted(region.label.name), " (", FormatBytes(region.size),
      " on ", pool, ", job ", std::quoted(region.label.job), ", pid ", process.pid, ") is ",
      last.resumed ? "resumed" : "suspended", ": it waited ", FormatDuration(last.wait),
      ", and copied ", FormatBytes(last.copied), " in ", FormatDuration(last.copy));
}

}  // namespace commpool::daemon
