// Reads one table of a TOML file, with errors that name the file, the line and the key.
#pragma once

#include <toml++/toml.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/failure.h"

namespace commpool::daemon {

// The keys that each table may have, by its name. The top level's is "".
using Schema = std::map<std::string_view, std::vector<std::string_view>>;

// Every call throws kInvalidArgument, as "FILE:LINE: KEY: what was expected".
class Section {
 public:
  // Refuses a key that the schema lacks. Both must outlive the section.
  Section(const toml::table& table, std::string_view name, const Schema& schema);

  // What is written as [key], and as [[key]].
  std::optional<Section> Table(std::string_view key) const;
  std::vector<Section> Tables(std::string_view key) const;

  // Calls `read` with the key's text, if it is there. A number is read as if it were in quotes.
  void Read(std::string_view key, const std::function<void(const std::string&)>& read) const;
  // The same for a key that must be there.
  void Require(std::string_view key, const std::function<void(const std::string&)>& read) const;
  void RequireList(std::string_view key,
                   const std::function<void(const std::vector<std::string>&)>& read) const;

  unsigned line() const { return table_->source().begin.line; }
  [[noreturn]] void Refuse(std::string_view why) const;

 private:
  std::string Name(std::string_view key) const;
  std::string Advise(std::string_view unknown_key) const;
  void Blame(std::string_view key, const std::function<void(const toml::node&)>& read) const;

  const toml::table* table_;
  std::string_view name_;
  const Schema* schema_;
};

}  // namespace commpool::daemon
