// commpoolctl history: who waited, for how long and behind whom, and what else has happened.
#include <absl/strings/str_join.h>
#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <fstream>
#include <iostream>

#include "common/posix.h"
#include "daemon/base/text.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/selection.h"
#include "daemon/ctl/table.h"
#include "daemon/ctl/timeline.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

v1::ListHistoryResponse SelectHistory(const Options& options) {
  using google::protobuf::util::TimeUtil;
  const auto duration = [](const std::string& text) {
    return TimeUtil::NanosecondsToDuration(ParseDuration(text).count());
  };
  v1::ListHistoryRequest request;
  if (!options.since.empty()) *request.mutable_since() = duration(options.since);
  if (!options.longer_than.empty()) *request.mutable_min_duration() = duration(options.longer_than);
  std::vector<std::string> kinds = options.kinds;
  if (kinds.empty() && options.timeline.empty()) {
    kinds = {"wait", "refusal", "suspend", "resume", "death"};
  }
  for (const std::string& kind : kinds) request.add_kinds(FromWord<v1::HistoryKind>(kind));

  v1::ListHistoryResponse history = Select(Control(options.dir), options, request);
  auto& entries = *history.mutable_entries();
  std::stable_sort(
      entries.pointer_begin(), entries.pointer_end(),
      [](const auto* one, const auto* other) { return one->start_time() < other->start_time(); });
  return history;
}

std::string OutcomeOf(const v1::HistoryEntry& entry) {
  if (entry.ongoing()) return "ongoing";
  if (entry.error() == v1::ERROR_CODE_UNSPECIFIED)
    return entry.kind() == v1::HISTORY_KIND_WAIT ? "granted" : "";
  return Word(entry.error()) + (entry.count() > 1 ? Cat(" x", entry.count()) : "");
}

Row HistoryRow(const v1::HistoryEntry& entry) {
  const auto who = [](std::string* out, const v1::Blocker& blocker) { *out += WhoIs(blocker); };
  const bool instant = entry.kind() == v1::HISTORY_KIND_DEATH ||
                       (entry.kind() == v1::HISTORY_KIND_REFUSAL && entry.count() == 1);
  return {{"BEGAN", LocalTime(entry.start_time())},
          {"KIND", Word(entry.kind())},
          {"TOOK", instant ? "" : Precisely(entry.duration()), Cell::kNumber},
          {"OUTCOME", OutcomeOf(entry)},
          {"POOL", ShortName(entry.pool())},
          {"SIZE", entry.size_bytes() > 0 ? FormatBytes(entry.size_bytes()) : "", Cell::kNumber},
          {"PID", entry.pid() != 0 ? Cat(entry.pid()) : "", Cell::kNumber},
          {"TENANT", entry.tenant()},
          {"JOB", entry.job()},
          {"NAME", entry.name()},
          {"BEHIND", absl::StrJoin(entry.behind(), ", ", who)}};
}

std::string HistoryTable(const v1::ListHistoryResponse& history) {
  if (history.entries().empty()) return "nothing in the history\n";
  const std::vector<std::string> lines = Align(history.entries(), kAnyWidth, HistoryRow);
  std::string text = lines.front() + "\n";
  for (int i = 0; i < history.entries_size(); ++i) {
    const v1::HistoryEntry& entry = history.entries(i);
    text += lines[i + 1] + "\n";
    // The columns say all there is of a switch, and of a wait that was granted after others left.
    const bool unexplained = entry.kind() == v1::HISTORY_KIND_WAIT && entry.behind().empty();
    if ((entry.error() != v1::ERROR_CODE_UNSPECIFIED || unexplained) && !entry.detail().empty()) {
      text += Cat("  ", Printable(entry.detail()), "\n");
    }
  }
  return text;
}

}  // namespace

int ShowHistory(const Options& options) {
  const v1::ListHistoryResponse history = SelectHistory(options);
  if (history.dropped_count() > 0) {
    Complain(
        Cat("the daemon has dropped its oldest entries, ", history.dropped_count(), " so far"));
  }
  if (options.timeline.empty()) {
    std::cout << (options.json ? Json(history) : HistoryTable(history));
  } else if (!(std::ofstream(options.timeline) << Timeline(history) << std::flush)) {
    throw ErrnoFailure(errno, "cannot write ", options.timeline);
  }
  return kDone;
}

}  // namespace commpool::daemon::ctl
