// commpoolctl: the operator's command line.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <string_view>

#include "common/paths.h"
#include "daemon/ctl/control_client.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/run.h"
#include "daemon/flags.h"
#include "daemon/text.h"

namespace commpool::daemon {
namespace {

int Main(int argc, char** argv) {
  std::string dir;
  bool json = false;
  std::string pool;
  PoolFlags daemon_flags;
  std::vector<std::string> command;

  CLI::App app("Shows who holds a node's pooled memory, or runs a command with a private daemon.",
               "commpoolctl");
  app.set_version_flag("--version", "commpoolctl " COMMPOOL_VERSION);
  app.require_subcommand(0, 1);
  CLI::App* status = app.add_subcommand("status", "Show each pool's limit and use");
  CLI::App* leases = app.add_subcommand("leases", "Show every lease and its holder");
  CLI::App* run = app.add_subcommand("run", "Run a command with a private daemon");

  for (CLI::App* level : {&app, status, leases}) {
    level
        ->add_option("--dir", dir,
                     "The daemon's directory; by default $COMMPOOL_DIR, then /run/commpool")
        ->type_name("DIR");
    level->add_flag_callback("--json", [&json] { json = true; }, "Print JSON, not a table");
  }
  leases->add_option("--pool", pool, "Only this pool's leases")->type_name("NAME");
  run->add_option("--dir", dir, "The daemon's directory; by default a new temporary one")
      ->type_name("DIR");
  daemon_flags.AddTo(*run);
  run->add_option("command", command, "The command and its arguments, after --")->type_name("");
  run->footer(
      "Sets COMMPOOL_DIR for the command, and exits with its status. For example:\n"
      "  commpoolctl run --gpu-limit 8GiB -- torchrun --nproc-per-node 2 train.py");

  // What follows "--" is the command's, and no parser may touch it.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  if (const auto exit = ParseCommandLine(app, static_cast<int>(dashes - argv), argv)) return *exit;
  if (dashes != end) command.insert(command.end(), dashes + 1, end);

  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kUsageError;
  }
  if (run->parsed() == command.empty()) {
    std::cerr << "commpoolctl: a command goes with run: commpoolctl run [flags] -- COMMAND...\n";
    return kUsageError;
  }
  if (run->parsed()) return RunWithDaemon(dir, daemon_flags.ToArguments(), command);

  if (dir.empty()) dir = DefaultDir();
  const auto print = [json](const auto& list) { std::cout << (json ? Json(list) : Table(list)); };
  status->parsed() ? print(FetchPools(dir)) : print(FetchLeases(dir, pool));
  return std::cout.flush() ? 0 : 1;
}

}  // namespace
}  // namespace commpool::daemon

int main(int argc, char** argv) {
  try {
    return commpool::daemon::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "commpoolctl: " << commpool::daemon::Printable(error.what()) << "\n";
    return 1;
  }
}
