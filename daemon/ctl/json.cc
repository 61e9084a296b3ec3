#include "daemon/ctl/json.h"

#include <google/protobuf/util/time_util.h>

#include <nlohmann/json.hpp>

#include "common/failure.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;
using Value = nlohmann::ordered_json;

Value ToValue(const pb::Message& message);

// One value of `field`: the one at `index` if it is repeated.
Value ToValue(const pb::Message& message, const Field& field, int index) {
  using Reflection = pb::Reflection;
  const Reflection& reflection = *message.GetReflection();
  const auto get = [&](auto single, auto repeated) {
    return field.is_repeated() ? (reflection.*repeated)(message, &field, index)
                               : (reflection.*single)(message, &field);
  };
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      return get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32);
    case Field::CPPTYPE_INT64:
      return get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64);
    case Field::CPPTYPE_UINT32:
      return get(&Reflection::GetUInt32, &Reflection::GetRepeatedUInt32);
    case Field::CPPTYPE_UINT64: {
      const std::uint64_t number = get(&Reflection::GetUInt64, &Reflection::GetRepeatedUInt64);
      // A fixed64 is 64 random bits, which many readers of JSON would round.
      return field.type() == Field::TYPE_FIXED64 ? Value(Cat(number)) : Value(number);
    }
    case Field::CPPTYPE_DOUBLE:
      return get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble);
    case Field::CPPTYPE_FLOAT:
      return get(&Reflection::GetFloat, &Reflection::GetRepeatedFloat);
    case Field::CPPTYPE_BOOL:
      return get(&Reflection::GetBool, &Reflection::GetRepeatedBool);
    case Field::CPPTYPE_ENUM:
      return get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name();
    case Field::CPPTYPE_STRING:
      return get(&Reflection::GetString, &Reflection::GetRepeatedString);
    case Field::CPPTYPE_MESSAGE:
      if (field.is_repeated())
        return ToValue(reflection.GetRepeatedMessage(message, &field, index));
      if (reflection.HasField(message, &field))
        return ToValue(reflection.GetMessage(message, &field));
  }
  return nullptr;
}

Value ToValue(const pb::Message& message) {
  if (const auto* duration = pb::DynamicCastToGenerated<pb::Duration>(&message)) {
    return pb::util::TimeUtil::ToString(*duration);
  }
  if (const auto* time = pb::DynamicCastToGenerated<pb::Timestamp>(&message)) {
    return pb::util::TimeUtil::ToString(*time);
  }
  Value object = Value::object();
  const pb::Descriptor& type = *message.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const Field& field = *type.field(i);
    if (field.name() == "next_page_token") continue;
    Value& value = object[field.name()];
    value = field.is_repeated() ? Value::array() : ToValue(message, field, 0);
    const int size = field.is_repeated() ? message.GetReflection()->FieldSize(message, &field) : 0;
    for (int index = 0; index < size; ++index) value.push_back(ToValue(message, field, index));
  }
  return object;
}

Value ToValue(const Holding& holding) {
  const Value lease = ToValue(holding.first);
  Value object;
  for (const char* key : {"pool", "tenant", "job", "kind", "group", "rank", "group_size"}) {
    object[key] = lease[key];
  }
  object["pids"] = Pids(holding.first);
  object["state"] = v1::LeaseState_Name(holding.state);
  object["lease_count"] = holding.lease_count;
  object["reserved_bytes"] = holding.reserved;
  object["live_bytes"] = holding.live ? Value(*holding.live) : Value(nullptr);
  return object;
}

Value ToValue(const Snapshot& snapshot) {
  Value object = ToValue(snapshot.pools);
  object.update(ToValue(snapshot.cards));
  object["holders"] = Value::array();
  for (const Holding& holding : snapshot.holdings) object["holders"].push_back(ToValue(holding));
  object.update(ToValue(snapshot.waiters));
  object.update(ToValue(snapshot.regions));
  object["versions"] = Value::array();
  for (const v1::Lease& lease : snapshot.versions) object["versions"].push_back(ToValue(lease));
  return object;
}

constexpr int kOneLine = -1;

// Labels are UTF-8, but a path need not be.
std::string Dump(const Value& value, int indent = 2) {
  return value.dump(indent, ' ', /*ensure_ascii=*/true, Value::error_handler_t::replace) + "\n";
}

}  // namespace

std::string Json(const pb::Message& message) { return Dump(ToValue(message)); }

std::string JsonLine(const pb::Message& message) { return Dump(ToValue(message), kOneLine); }

std::string JsonLine(const std::vector<std::pair<std::string, std::string>>& fields) {
  Value object;
  for (const auto& [key, text] : fields) object[key] = text;
  return Dump(object, kOneLine);
}

std::string StatusJson(const Snapshot& snapshot) { return Dump(ToValue(snapshot)); }

std::string TopJson(const Snapshot& snapshot) {
  Value object = ToValue(snapshot);
  object.update(ToValue(snapshot.leases));
  object["daemon"] = ToValue(snapshot.daemon);
  return Dump(object);
}

std::string Json(const Findings& findings, bool healthy) {
  Value checks = Value::array();
  for (const Finding& finding : findings) {
    checks.push_back({{"check", finding.check},
                      {"verdict", Name(finding.verdict)},
                      {"detail", finding.detail},
                      {"advice", finding.advice}});
  }
  return Dump({{"healthy", healthy}, {"checks", checks}});
}

}  // namespace commpool::daemon::ctl
