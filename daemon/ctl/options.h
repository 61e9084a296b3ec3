// What was typed. Each command reads its own part, and the parser has checked the form of each.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace commpool::daemon::ctl {

struct Options {
  std::string dir;
  bool json = false;

  // Filters. Empty or 0 means that none was given: the parser refuses those values.
  std::vector<std::string> pools;
  std::string tenant;
  std::string job;
  std::string state;
  std::string kind;
  std::int32_t pid = 0;

  std::vector<std::uint64_t> ids;  // revoke
  bool revoke = false;             // drain
  bool undo = false;               // drain
  std::string wait;                // drain
  std::string limit;               // quota set
  std::string other_tenant;        // share
  std::string interval = "1s";     // top
  std::uint64_t count = 0;         // watch
  std::vector<std::string> kinds;  // history
  std::string since;               // history
  std::string longer_than;         // history
  std::string timeline;            // history and run
  std::string automatic;           // run
  bool turns = false;              // run
  std::int32_t priority = 0;       // run
};

}  // namespace commpool::daemon::ctl
