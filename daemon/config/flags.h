// The daemon's command line, which `commpoolctl run` shares.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/config/source.h"

namespace CLI {
class App;
}

namespace commpool::daemon {

// The exit status for a bad command line or config file.
inline constexpr int kUsageError = 2;

// --config, and a flag for each setting but `dir`.
struct PoolFlags {
  // Makes `app` fill in `source`, so this must outlive its parsing.
  void AddTo(CLI::App& app);
  // Those that were given, as arguments for commpoold.
  std::vector<std::string> ToArguments() const;

  ConfigSource source;
};

struct DaemonFlags {
  void AddTo(CLI::App& app);

  PoolFlags pools;
  bool check = false;
  int ready_fd = -1;
};

// Returns an exit status if the program should end now, having printed help or an error.
std::optional<int> ParseDaemonFlags(int argc, char** argv, DaemonFlags& flags);

// The same for any command line.
std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv);

}  // namespace commpool::daemon
