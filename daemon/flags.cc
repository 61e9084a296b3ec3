#include "daemon/flags.h"

#include <CLI/CLI.hpp>

#include "common/failure.h"
#include "common/paths.h"
#include "daemon/text.h"
#include "daemon/units.h"

namespace commpool::daemon {
namespace {

// Below this, ordinary scheduling delays would expire healthy holders.
constexpr std::chrono::milliseconds kShortestTtl(50);

// Turns a parser that throws into a check for CLI11.
template <typename Parse>
std::function<std::string(const std::string&)> ParsesWith(Parse parse) {
  return [parse](const std::string& text) -> std::string {
    try {
      parse(text);
      return "";
    } catch (const Failure& failure) {
      return failure.what();
    }
  };
}

void CheckLimit(const std::string& text) { ParseLimit(text, kMaxSize); }

void CheckTtl(const std::string& text) {
  if (ParseDuration(text) < kShortestTtl) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too short: the least is ",
                  FormatDuration(kShortestTtl));
  }
}

}  // namespace

void PoolFlags::AddTo(CLI::App& app) {
  const auto add = [&app](const char* name, std::string& value, const char* type,
                          const char* help) {
    return app.add_option(name, value, help)
        ->type_name(type)
        ->capture_default_str()
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  };
  add("--host-limit", host_limit, "SIZE|PERCENT", "The most host memory to lease out")
      ->check(ParsesWith(CheckLimit));
  add("--gpu-limit", gpu_limit, "SIZE|PERCENT", "The most memory to lease out on each GPU")
      ->check(ParsesWith(CheckLimit));
  add("--lease-ttl", lease_ttl, "DURATION", "How long a holder may be silent before it is fenced")
      ->check(ParsesWith(CheckTtl));
  add("--warm-for", warm_for, "DURATION", "How long to keep a released slab; 0 keeps none")
      ->check(ParsesWith(ParseDuration));
  add("--device-nodes", device_nodes, "DIR", "Where the GPUs' nvidiaN files are");
  add("--log-level", log_level, "LEVEL", "With debug, every grant and release is logged")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
}

std::vector<std::string> PoolFlags::ToArguments() const {
  return {"--host-limit", host_limit, "--gpu-limit",    gpu_limit,    "--lease-ttl", lease_ttl,
          "--warm-for",   warm_for,   "--device-nodes", device_nodes, "--log-level", log_level};
}

std::optional<int> ParseDaemonFlags(int argc, char** argv, DaemonFlags& flags) {
  CLI::App app("Owns this node's pools of host and GPU memory, and leases slabs of them.",
               "commpoold");
  app.set_version_flag("--version", "commpoold " COMMPOOL_VERSION);
  app.add_option("--dir", flags.dir,
                 "Where to put the sockets; by default $COMMPOOL_DIR, then /run/commpool")
      ->type_name("DIR");
  flags.pools.AddTo(app);
  app.add_option("--ready-fd", flags.ready_fd,
                 "Write a newline to this fd, and close it, once both sockets listen")
      ->type_name("FD");
  app.footer(
      "A SIZE is bytes, or has a unit: 512MiB, 2G, 1.5G. A PERCENT, such as 25%, is of the\n"
      "device's memory. A DURATION has a unit: 250ms, 10s, 5m.\n\n"
      "Trainers connect to DIR/public/client.sock. Operators use commpoolctl, or gRPC:\n"
      "  grpcurl -plaintext unix:///run/commpool/control.sock describe commpool.v1.Allocator");
  const std::optional<int> status = ParseCommandLine(app, argc, argv);
  if (flags.dir.empty()) flags.dir = DefaultDir();
  return status;
}

std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv) {
  app.failure_message([name = app.get_name()](const CLI::App*, const CLI::Error& error) {
    return Cat(name, ": ", Printable(error.what()), "\nRun with --help for more.\n");
  });
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
}

}  // namespace commpool::daemon
