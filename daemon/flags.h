// The daemon's command line, which `commpoolctl run` shares.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace commpool::daemon {

// The exit status for a bad command line.
inline constexpr int kUsageError = 2;

// As typed. Once the command line has been parsed, each is known to be valid.
struct PoolFlags {
  std::string host_limit = "50%";
  std::string gpu_limit = "90%";
  std::string lease_ttl = "10s";
  std::string warm_for = "30s";
  std::string device_nodes = "/dev";
  std::string log_level = "info";

  // Makes `app` fill these in, so they must outlive its parsing.
  void AddTo(CLI::App& app);
  // The same, as arguments for commpoold.
  std::vector<std::string> ToArguments() const;
};

struct DaemonFlags {
  std::string dir;
  PoolFlags pools;
  int ready_fd = -1;
};

// Returns an exit status if the program should end now, having printed help or an error.
std::optional<int> ParseDaemonFlags(int argc, char** argv, DaemonFlags& flags);

// The same for any command line.
std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv);

}  // namespace commpool::daemon
