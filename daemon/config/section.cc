#include "daemon/config/section.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "daemon/base/text.h"
#include "daemon/base/units.h"

namespace commpool::daemon {
namespace {

template <typename... Parts>
Failure At(const toml::source_region& where, const Parts&... parts) {
  return Failure(Code::kInvalidArgument, *where.path, ":", where.begin.line, ": ", parts...);
}

std::string TextOf(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return Cat(whole->get());
  if (const auto* real = node.as_floating_point()) return Cat(std::setprecision(15), real->get());
  throw Failure(Code::kInvalidArgument, "expected text in quotes or a number, not this ",
                node.type());
}

// How many letters must be added, dropped or changed to make one the other.
std::size_t Distance(std::string_view one, std::string_view other) {
  std::vector<std::size_t> row(other.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : one) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t changed = diagonal + (letter == other[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

Section::Section(const toml::table& table, std::string_view name, const Schema& schema)
    : table_(&table), name_(name), schema_(&schema) {
  const toml::key* first = nullptr;
  for (const auto& [key, value] : table) {
    if (std::ranges::count(schema.at(name), key.str()) != 0) continue;
    if (first == nullptr || key.source().begin < first->source().begin) first = &key;
  }
  if (first == nullptr) return;
  throw At(first->source(), "unknown key ", Quoted(Name(first->str())), ": ", Advise(first->str()));
}

std::string Section::Advise(std::string_view unknown_key) const {
  // A line that is added at the end of a file falls into its last table.
  for (const auto& [table, keys] : *schema_) {
    if (table == name_ || std::ranges::count(keys, unknown_key) == 0) continue;
    if (table.empty()) return "it belongs at the top of the file, before the first [table]";
    if (name_.empty()) return Cat("it belongs in the table ", Quoted(table));
  }
  const std::vector<std::string_view>& keys = schema_->at(name_);
  const auto distance = [typed = Folded(unknown_key)](auto key) { return Distance(typed, key); };
  const std::string_view near = std::ranges::min(keys, {}, distance);
  if (distance(near) <= std::max<std::size_t>(2, near.size() / 3)) {
    return Cat("did you mean ", Quoted(near), "?");
  }
  std::string expected = "expected ";
  for (const std::string_view key : keys) {
    expected += Cat(key == keys.front() ? "" : key == keys.back() ? " or " : ", ", key);
  }
  return expected;
}

std::optional<Section> Section::Table(std::string_view key) const {
  const toml::node* node = table_->get(key);
  if (node == nullptr) return std::nullopt;
  if (!node->is_table())
    throw At(node->source(), key, ": expected a table that begins [", key, "]");
  return Section(*node->as_table(), key, *schema_);
}

std::vector<Section> Section::Tables(std::string_view key) const {
  const toml::node* node = table_->get(key);
  if (node == nullptr || (node->is_array() && node->as_array()->empty())) return {};
  if (!node->is_array_of_tables()) {
    throw At(node->source(), key, ": expected tables that each begin [[", key, "]]");
  }
  std::vector<Section> sections;
  for (const toml::node& each : *node->as_array()) {
    sections.emplace_back(*each.as_table(), key, *schema_);
  }
  return sections;
}

void Section::Read(std::string_view key,
                   const std::function<void(const std::string&)>& read) const {
  if (table_->contains(key)) Require(key, read);
}

void Section::Require(std::string_view key,
                      const std::function<void(const std::string&)>& read) const {
  Blame(key, [&](const toml::node& node) { read(TextOf(node)); });
}

void Section::RequireList(std::string_view key,
                          const std::function<void(const std::vector<std::string>&)>& read) const {
  Blame(key, [&](const toml::node& node) {
    if (!node.is_array()) throw Failure(Code::kInvalidArgument, "expected a list in [brackets]");
    std::vector<std::string> texts;
    for (const toml::node& each : *node.as_array()) texts.push_back(TextOf(each));
    read(texts);
  });
}

void Section::Refuse(std::string_view why) const { throw At(table_->source(), name_, ": ", why); }

std::string Section::Name(std::string_view key) const {
  return Cat(name_, name_.empty() ? "" : ".", key);
}

void Section::Blame(std::string_view key,
                    const std::function<void(const toml::node&)>& read) const {
  const toml::node* node = table_->get(key);
  if (node == nullptr) Refuse(Cat("expected the key ", Quoted(key), " in this table"));
  try {
    read(*node);
  } catch (const Failure& failure) {
    throw At(node->source(), Name(key), ": ", failure.what());
  }
}

}  // namespace commpool::daemon
