#include "daemon/config/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "common/failure.h"
#include "daemon/base/text.h"
#include "daemon/config/config.h"

namespace commpool::daemon {
namespace {

void AddFlag(CLI::App& app, const Setting& setting, ConfigSource& source) {
  const auto keep = [&setting, &source](const std::string& text) {
    try {
      source.flags[setting.key] = setting.check(text);
    } catch (const Failure& failure) {
      throw CLI::ValidationError(setting.Flag(), failure.what());
    }
  };
  app.add_option_function<std::string>(setting.Flag(), keep, std::string(setting.help))
      ->type_name(std::string(setting.type))
      ->default_str(Config().*setting.value)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

}  // namespace

void PoolFlags::AddTo(CLI::App& app) {
  const auto keep = [this](const std::string& file) {
    // An unset variable in a script must not pass for a file with no limits in it.
    if (file.empty()) throw CLI::ValidationError("--config", "expected a file's path");
    source.file = file;
  };
  app.add_option_function<std::string>("--config", keep,
                                       "A TOML file of settings; flags win over it")
      ->type_name("FILE");
  for (const Setting& setting : Settings()) {
    if (setting.value != &Config::dir) AddFlag(app, setting, source);
  }
}

std::vector<std::string> PoolFlags::ToArguments() const {
  std::vector<std::string> arguments;
  if (!source.file.empty()) arguments = {"--config", source.file};
  for (const Setting& setting : Settings()) {
    const auto flag = source.flags.find(setting.key);
    if (flag != source.flags.end())
      arguments.insert(arguments.end(), {setting.Flag(), flag->second});
  }
  return arguments;
}

void DaemonFlags::AddTo(CLI::App& app) {
  app.set_help_flag("-h,--help", "Print the options");
  app.set_version_flag("--version", "commpoold " COMMPOOL_VERSION, "Print the version");
  AddFlag(app, *std::ranges::find(Settings(), &Config::dir, &Setting::value), pools.source);
  pools.AddTo(app);
  app.add_flag_callback(
      "--check", [this] { check = true; }, "Check the config file and the flags, and exit");
  app.add_option("--ready-fd", ready_fd,
                 "Write a newline to this fd, and close it, once its sockets listen")
      ->type_name("FD");
}

std::optional<int> ParseDaemonFlags(int argc, char** argv, DaemonFlags& flags) {
  CLI::App app("Hands out this node's host and GPU memory, and tracks who holds it.", "commpoold");
  flags.AddTo(app);
  app.footer(
      "A SIZE is bytes, or has a unit: 512MiB, 2G, 1.5G. A PERCENT, such as 25%, is of the\n"
      "device's memory. A DURATION has a unit: 250ms, 10s, 5m.\n\n"
      "SIGHUP reads the config file again. No lease is lost, and a bad file changes nothing.\n\n"
      "Trainers connect to DIR/public/client.sock. Operators use commpoolctl, or gRPC:\n"
      "  grpcurl -plaintext unix:///run/commpool/control.sock describe commpool.v1.Allocator");
  return ParseCommandLine(app, argc, argv);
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
