#include "daemon/ctl/report.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <clocale>
#include <cwchar>
#include <nlohmann/json.hpp>
#include <vector>

#include "common/bytes.h"
#include "common/failure.h"
#include "daemon/text.h"

namespace commpool::daemon {
namespace {

using Object = nlohmann::ordered_json;
using Row = std::vector<std::string>;

struct Column {
  const char* title;
  bool numeric = false;
};

// How many cells of a terminal `text` takes. REQUIRES: it is UTF-8.
std::size_t Width(const std::string& text) {
  // Labels are UTF-8 whatever the user's locale is.
  static const bool utf8 = std::setlocale(LC_CTYPE, "C.UTF-8") != nullptr;
  std::wstring wide(text.size(), L'\0');
  const std::size_t length = utf8 ? std::mbstowcs(wide.data(), text.c_str(), wide.size()) : 0;
  if (!utf8 || length > wide.size()) return text.size();
  const int width = ::wcswidth(wide.data(), length);
  return width < 0 ? length : width;
}

std::string Align(const std::vector<Column>& columns, std::vector<Row> rows) {
  Row& titles = *rows.emplace(rows.begin());
  for (const Column& column : columns) titles.emplace_back(column.title);

  std::vector<std::size_t> widths(columns.size());
  for (Row& row : rows) {
    for (std::size_t i = 0; i < columns.size(); ++i) {
      row[i] = row[i].empty() ? "-" : Printable(row[i]);
      widths[i] = std::max(widths[i], Width(row[i]));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const std::string padding(widths[i] - Width(row[i]), ' ');
      text += columns[i].numeric ? padding + row[i] : row[i] + padding;
      text += "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

// "LEASE_STATE_ACTIVE" gives "active".
std::string LastWord(const std::string& constant) {
  std::string word = constant.substr(constant.rfind('_') + 1);
  for (char& letter : word) letter = static_cast<char>(std::tolower(letter));
  return word;
}

// "GPU-5f3a81c2": enough of a UUID to tell a node's GPUs apart.
std::string ShortName(const std::string& pool) { return pool.substr(0, 12); }

Row ToRow(const v1::Lease& lease) {
  std::string pids;
  for (const v1::Holder& holder : lease.holders()) {
    pids += Cat(pids.empty() ? "" : ",", holder.pid());
  }
  const bool in_group = lease.group_size() > 0;
  return {Cat(lease.id()),
          ShortName(lease.pool()),
          FormatBytes(lease.size_bytes()),
          LastWord(v1::LeaseState_Name(lease.state())),
          pids,
          lease.tenant(),
          lease.job(),
          in_group ? lease.group() : lease.name(),
          in_group ? Cat(lease.rank(), "/", lease.group_size()) : "",
          LastWord(v1::SlabOrigin_Name(lease.origin())),
          LastWord(v1::Registration_Name(lease.registration()))};
}

Object ToJson(const v1::Lease& lease) {
  using google::protobuf::util::TimeUtil;
  Object holders = Object::array();
  for (const v1::Holder& holder : lease.holders()) holders.push_back({{"pid", holder.pid()}});
  const auto& names = lease.communicators();
  return {{"id", lease.id()},
          {"pool", lease.pool()},
          {"name", lease.name()},
          {"group", lease.group()},
          {"size_bytes", lease.size_bytes()},
          {"state", v1::LeaseState_Name(lease.state())},
          {"holders", holders},
          {"tenant", lease.tenant()},
          {"job", lease.job()},
          {"rank", lease.rank()},
          {"group_size", lease.group_size()},
          {"group_id", Cat(lease.group_id())},  // Many readers of JSON would round 64 random bits.
          {"origin", v1::SlabOrigin_Name(lease.origin())},
          {"registration", v1::Registration_Name(lease.registration())},
          {"communicators", std::vector<std::string>(names.begin(), names.end())},
          {"ttl", TimeUtil::ToString(lease.ttl())},
          {"ttl_remaining", lease.has_ttl_remaining()
                                ? Object(TimeUtil::ToString(lease.ttl_remaining()))
                                : Object(nullptr)}};
}

Object ToJson(const v1::Pool& pool) {
  return {{"name", pool.name()},
          {"limit_bytes", pool.limit_bytes()},
          {"leased_bytes", pool.leased_bytes()},
          {"draining_bytes", pool.draining_bytes()},
          {"idle_bytes", pool.idle_bytes()},
          {"granularity_bytes", pool.granularity_bytes()},
          {"lease_count", pool.lease_count()},
          {"waiter_count", pool.waiter_count()},
          {"description", pool.description()}};
}

template <typename Messages>
std::string JsonList(const char* key, const Messages& messages) {
  Object document = {{key, Object::array()}};
  for (const auto& message : messages) document[key].push_back(ToJson(message));
  return document.dump(2, ' ', /*ensure_ascii=*/true) + "\n";
}

}  // namespace

std::string Table(const v1::ListPoolsResponse& pools) {
  std::vector<Row> rows;
  for (const v1::Pool& pool : pools.pools()) {
    rows.push_back({pool.name(), FormatBytes(pool.limit_bytes()), FormatBytes(pool.leased_bytes()),
                    FormatBytes(pool.draining_bytes()), FormatBytes(pool.idle_bytes()),
                    Cat(pool.lease_count()), Cat(pool.waiter_count()), pool.description()});
  }
  return Align({{"POOL"},
                {"LIMIT", true},
                {"LEASED", true},
                {"DRAINING", true},
                {"IDLE", true},
                {"LEASES", true},
                {"WAITING", true},
                {"DEVICE"}},
               std::move(rows));
}

std::string Table(const v1::ListLeasesResponse& leases) {
  if (leases.leases().empty()) return "no leases\n";
  std::vector<Row> rows;
  for (const v1::Lease& lease : leases.leases()) rows.push_back(ToRow(lease));
  return Align({{"ID", true},
                {"POOL"},
                {"SIZE", true},
                {"STATE"},
                {"PID", true},
                {"TENANT"},
                {"JOB"},
                {"GROUP/NAME"},
                {"RANK", true},
                {"ORIGIN"},
                {"REGISTERED"}},
               std::move(rows));
}

std::string Json(const v1::ListPoolsResponse& pools) { return JsonList("pools", pools.pools()); }

std::string Json(const v1::ListLeasesResponse& leases) {
  return JsonList("leases", leases.leases());
}

}  // namespace commpool::daemon
