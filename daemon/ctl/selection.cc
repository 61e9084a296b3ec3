#include "daemon/ctl/selection.h"

#include <absl/strings/str_join.h>
#include <strings.h>

#include <set>

#include "daemon/base/text.h"
#include "daemon/ctl/exit_status.h"

namespace commpool::daemon::ctl {
namespace {

std::vector<std::string> Match(const v1::ListPoolsResponse& all, const std::string& typed) {
  if (::strcasecmp(typed.c_str(), "cpu") == 0) return {"host"};
  const bool every_gpu = ::strcasecmp(typed.c_str(), "gpu") == 0;
  const bool prefix = every_gpu || ::strncasecmp(typed.c_str(), "gpu-", 4) == 0;
  std::vector<std::string> matches;
  for (const v1::Pool& pool : all.pools()) {
    // One more byte takes in the terminator, so that only the whole name matches.
    const std::size_t length = typed.size() + (prefix ? 0 : 1);
    if (::strncasecmp(pool.name().c_str(), typed.c_str(), length) == 0) {
      matches.push_back(pool.name());
    }
  }
  if (matches.empty()) {
    const std::string known = absl::StrJoin(
        all.pools(), ", ",
        [](std::string* out, const v1::Pool& pool) { *out += ShortName(pool.name()); });
    throw Refusal(Code::kNotFound, "no pool ", Quoted(typed), ": this daemon has ", known);
  }
  if (matches.size() > 1 && !every_gpu) {
    throw Refusal(Code::kInvalidArgument, Quoted(typed), " could be ", matches[0], " or ",
                  matches[1], ". Type more of it, or \"gpu\" for every GPU.");
  }
  return matches;
}

}  // namespace

PoolSelection::PoolSelection(const v1::ListPoolsResponse& all,
                             const std::vector<std::string>& names) {
  std::set<std::string> chosen;
  for (const std::string& typed : names) {
    for (const std::string& name : Match(all, typed)) chosen.insert(name);
  }
  for (const v1::Pool& pool : all.pools()) {
    if (names.empty() || chosen.contains(pool.name())) *pools_.add_pools() = pool;
  }
}

bool PoolSelection::Has(const std::string& pool) const {
  return std::ranges::any_of(pools_.pools(),
                             [&pool](const v1::Pool& each) { return each.name() == pool; });
}

void PoolSelection::Narrow(google::protobuf::Message& message) const {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> present;
  fields.ListFields(message, &present);
  for (const auto* field : present) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      Narrow(*fields.MutableMessage(&message, field));
    } else if (const auto* pool = field->message_type()->FindFieldByName("pool")) {
      int kept = 0;
      for (int i = 0; i < fields.FieldSize(message, field); ++i) {
        const auto& item = fields.GetRepeatedMessage(message, field, i);
        if (Has(item.GetReflection()->GetString(item, pool)))
          fields.SwapElements(&message, field, kept++, i);
      }
      while (fields.FieldSize(message, field) > kept) fields.RemoveLast(&message, field);
    }
  }
}

}  // namespace commpool::daemon::ctl
