// Where a Config comes from, at the start and at each reload.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

namespace commpool::daemon {

struct Config;

struct ConfigSource {
  // Throws Failure if the file cannot be read or is wrong. May block.
  Config Load() const;

  std::filesystem::path file;                     // May be empty.
  std::map<std::string_view, std::string> flags;  // By Setting::key. They win over the file.
};

}  // namespace commpool::daemon
