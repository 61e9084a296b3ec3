#include "daemon/ctl/timeline.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "common/bytes.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

class Rows {
 public:
  explicit Rows(nlohmann::json& events) : events_(events) {}

  // The "pid" and "tid" of a row that has room from `start` to `end`.
  std::pair<int, int> Place(const v1::HistoryEntry& entry, std::int64_t start, std::int64_t end) {
    const auto [pool, is_new] = pools_.try_emplace(entry.pool(), pools_.size() + 1);
    if (is_new) Name("process_name", pool->second, 0, entry.pool());
    const std::string who = WhoIs(entry);
    std::vector<Row>& rows = rows_[{entry.pool(), who}];
    for (Row& row : rows) {
      while (!row.open.empty() && row.open.back() <= start) row.open.pop_back();
      if (!row.open.empty() && row.open.back() < end) continue;
      row.open.push_back(end);
      return {pool->second, row.id};
    }
    rows.push_back({++last_row_, {end}});
    Name("thread_name", pool->second, last_row_, who);
    return {pool->second, last_row_};
  }

 private:
  struct Row {
    int id;
    std::vector<std::int64_t> open;  // The ends of the slices that are open, outermost first.
  };

  void Name(const char* what, int pid, int tid, const std::string& name) {
    events_.push_back(
        {{"ph", "M"}, {"name", what}, {"pid", pid}, {"tid", tid}, {"args", {{"name", name}}}});
  }

  nlohmann::json& events_;
  std::map<std::string, int> pools_;
  std::map<std::pair<std::string, std::string>, std::vector<Row>> rows_;
  int last_row_ = 1000;  // Above every pool's number: a tid that equals a pid is a main thread.
};

}  // namespace

std::string Timeline(const v1::ListHistoryResponse& history) {
  using google::protobuf::util::TimeUtil;
  nlohmann::json events = nlohmann::json::array();
  Rows rows(events);
  for (const v1::HistoryEntry& entry : history.entries()) {
    const std::int64_t start = TimeUtil::TimestampToMicroseconds(entry.start_time());
    const std::int64_t length = TimeUtil::DurationToMicroseconds(entry.duration());
    const auto [pid, tid] = rows.Place(entry, start, start + length);
    nlohmann::json behind = nlohmann::json::array();
    for (const v1::Blocker& blocker : entry.behind()) behind.push_back(WhoIs(blocker));
    events.push_back({{"ph", "X"},
                      {"name", Word(entry.kind())},
                      {"cat", Word(entry.kind())},
                      {"ts", start},
                      {"dur", length},
                      {"pid", pid},
                      {"tid", tid},
                      {"args",
                       {{"size", FormatBytes(entry.size_bytes())},
                        {"name", entry.name()},
                        {"tenant", entry.tenant()},
                        {"detail", entry.detail()},
                        {"behind", behind}}}});
  }
  const nlohmann::json trace = {{"traceEvents", events}, {"displayTimeUnit", "ms"}};
  return trace.dump(-1, ' ', /*ensure_ascii=*/true) + "\n";
}

}  // namespace commpool::daemon::ctl
