// commpoolctl: the operator's command line.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <map>
#include <span>
#include <string_view>

#include "common/number.h"
#include "daemon/base/text.h"
#include "daemon/config/config.h"
#include "daemon/config/flags.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/completion.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/manual.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/run.h"
#include "daemon/ctl/shared_daemon.h"
#include "daemon/ctl/table.h"

namespace commpool::daemon::ctl {
namespace {

constexpr std::chrono::milliseconds kShortestInterval(100);

// Turns a function that throws Failure into a check for CLI11.
CLI::Validator Checked(const std::function<void(const std::string&)>& check) {
  const auto explain = [check](const std::string& text) -> std::string {
    try {
      check(text);
      return "";
    } catch (const Failure& failure) {
      return failure.what();
    }
  };
  return {explain, ""};
}

CLI::Option* AddValue(CLI::App& app, const char* name, auto& value, const char* type,
                      const std::function<void(const std::string&)>& check, const char* help) {
  return app.add_option(name, value, help)->type_name(type)->check(Checked(check));
}

// To the daemon an empty filter matches everything, so `revoke --job "$UNSET"` must not get there.
void CheckName(const std::string& text) {
  if (text.empty()) throw Failure(Code::kInvalidArgument, "it is empty");
  CheckLabel("it", text);
}

// CLI11 alone would take "010" for 8, and "-1" for a huge number.
template <typename Number>
void CheckPositive(const std::string& text) {
  if (!ToNumber<Number>(text, 1) || text[0] == '0') {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is not a number from 1 to ",
                  std::numeric_limits<Number>::max());
  }
}

void CheckInterval(const std::string& text) { ParseAtLeast(text, kShortestInterval); }

// `choices` is as "a|b|c".
CLI::Option* OneOf(CLI::Option* option, const std::string& choices) {
  return option->type_name(choices)->check(Checked([choices](const std::string& text) {
    const std::vector<std::string> words = CLI::detail::split(choices, '|');
    if (std::ranges::find(words, text) == words.end()) {
      throw Failure(Code::kInvalidArgument, Quoted(text), " is not one of ", choices);
    }
  }));
}

// Without CLI11's remark on how many subcommands may be given, which it words as being of options.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_description(const CLI::App* app) const override {
    return app->get_description() + "\n";
  }
};

class CommandLine {
 public:
  CommandLine() {
    app_.formatter(std::make_shared<HelpFormatter>());
    app_.get_formatter()->column_width(28);
    app_.set_help_flag("-h,--help", "Print this help");
    app_.set_version_flag("--version", "commpoolctl " COMMPOOL_VERSION, "Print the version");
    app_.require_subcommand(0, 1);
    AddCommonOptions(app_);
    AddViews();
    AddReclaiming();
    AddQuotas();
    AddShares();
    AddTools();
    app_.footer(
        "Who holds the memory, and why is my job waiting?\n"
        "  commpoolctl status\n\n"
        "DIR is $COMMPOOL_DIR by default, then /run/commpool, or that of your --turns\n"
        "commands if only theirs has a daemon. A POOL is host (or cpu), gpu for every\n"
        "GPU, or the start of a GPU's UUID, as in GPU-5f3a.\n\n"
        "Exit status: 0 done; 1 the daemon is out of reach, or doctor found a problem;\n"
        "2 a bad command line; 3 the daemon refused; 4 drain --wait ran out of time.");
  }

  int Run(int argc, char** argv) {
    char** const end = argv + argc;
    if (argc > 1 && argv[1] == std::string_view("__complete")) {
      std::cout << Complete(app_, {argv + 2, end});
      return kDone;
    }
    // For the build, which makes the man pages from their templates.
    if (argc > 1 && argv[1] == std::string_view("__manual")) {
      std::cout << FillManPage(Cat(std::cin.rdbuf()), app_);
      return kDone;
    }
    // What follows run's "--" is the command's, and no parser may touch it.
    char** const dashes = std::find(FindRun(argv, end), end, std::string_view("--"));
    if (const auto exit = ParseCommandLine(app_, static_cast<int>(dashes - argv), argv))
      return *exit;
    if (dashes != end) command_.insert(command_.end(), dashes + 1, end);

    const CLI::App* chosen = &app_;
    while (!chosen->get_subcommands().empty()) chosen = chosen->get_subcommands().front();
    if (chosen == &app_) {
      std::cerr << app_.help();
      return kUsageError;
    }
    if (const char* mistake = Mistake(chosen->get_name(), {argv, dashes})) {
      Complain(mistake);
      return kUsageError;
    }
    if (options_.dir.empty() && chosen->get_name() != "run") options_.dir = FindDaemon();
    return actions_.at(chosen)(options_);
  }

 private:
  using Action = std::function<int(const Options&)>;

  // Where the subcommand is, if it is run. Otherwise `end`.
  static char** FindRun(char** argv, char** end) {
    char** word = argv + 1;
    while (word < end && **word == '-') word += *word == std::string_view("--dir") ? 2 : 1;
    return word < end && *word == std::string_view("run") ? word : end;
  }

  // What CLI11 has no rule for. Null if there is none.
  const char* Mistake(const std::string& command, std::span<char* const> words) const {
    if (command == "run" && command_.empty()) {
      return "a command goes with run: commpoolctl run [flags] -- COMMAND...";
    }
    const bool names_holder =
        !options_.tenant.empty() || !options_.job.empty() || options_.pid != 0;
    const bool by_id = !options_.ids.empty();
    if (command == "revoke" && (by_id ? names_holder || !options_.pools.empty() : !names_holder)) {
      return "revoke takes either ids, or filters with one of --tenant, --job and --pid among "
             "them. For all of a pool's leases, use drain --revoke.";
    }
    // CLI11 reads it as a list of no pools, which would mean all of them.
    if (command == "drain" &&
        std::ranges::any_of(words, [](const char* word) { return *word == '['; })) {
      return "a list in brackets is not a pool";
    }
    if (options_.undo && (options_.revoke || !options_.wait.empty())) {
      return "--undo goes with neither --revoke nor --wait";
    }
    return nullptr;
  }

  void AddCommonOptions(CLI::App& app) {
    app.add_option("--dir", options_.dir, "The daemon's directory")->type_name("DIR");
    app.add_flag_callback("--json", [this] { options_.json = true; }, "Print JSON");
  }

  CLI::App& Add(CLI::App& parent, const char* name, const char* summary, Action action,
                const char* notes, const char* example) {
    CLI::App& command = *parent.add_subcommand(name, summary);
    command.footer(Cat(notes, "\n\nExample:\n  commpoolctl ", example));
    AddCommonOptions(command);
    actions_[&command] = std::move(action);
    return command;
  }

  CLI::Option* AddPools(CLI::App& app, const char* name, const char* help) {
    const auto add = [this](const std::vector<std::string>& names) {
      options_.pools.insert(options_.pools.end(), names.begin(), names.end());
    };
    return app.add_option_function<std::vector<std::string>>(name, add, help)
        ->type_name("POOL")
        ->check(Checked(CheckName));
  }

  void AddPoolOption(CLI::App& app, const char* help = "Only this pool; may be repeated") {
    AddPools(app, "--pool", help)->allow_extra_args(false)->option_text("POOL");
  }

  void AddTenantFilter(CLI::App& app) {
    AddValue(app, "--tenant", options_.tenant, "TENANT", CheckName,
             "Only this tenant, such as uid:1000");
  }

  void AddJobFilters(CLI::App& app) {
    AddPoolOption(app);
    AddTenantFilter(app);
    AddValue(app, "--job", options_.job, "JOB", CheckName, "Only this job");
  }

  void AddPidFilter(CLI::App& app, const char* help = "Only what this process holds") {
    AddValue(app, "--pid", options_.pid, "PID", CheckPositive<std::int32_t>, help);
  }

  void AddViews() {
    AddPoolOption(
        Add(app_, "status", "Show the pools, who holds them and who waits", ShowStatus,
            "Under the pools come every process on a GPU, the five largest holders of each\n"
            "pool, and every waiter and why. Any user may run it.",
            "status --pool gpu"));

    CLI::App& leases =
        Add(app_, "leases", "Show every lease and its holder", ShowLeases,
            "A lease must match every filter.", "leases --job rollout --state expired");
    AddJobFilters(leases);
    AddPidFilter(leases);
    OneOf(leases.add_option("--state", options_.state, "Only those in this state"),
          "active|expired|revoked|draining");
    OneOf(leases.add_option("--kind", options_.kind, "Only those of this kind"),
          "group|claim|buffer|handoff|manual|region|parked|promise|version");

    AddJobFilters(
        Add(app_, "waiters", "Show each request that is waiting, and why", ShowWaiters,
            "FOR says what it waits for: room in the pool, its tenant's quota, an earlier request\n"
            "(turn), its peers (the other ranks of its group), or a name to be published.",
            "waiters --job trainer"));

    AddHistory();

    CLI::App& top =
        Add(app_, "top", "Show pools, processes, waiters and leases, live", Top,
            "Keys: q quits; Up, Down, PgUp, PgDn, Home and End scroll; Tab goes to the next\n"
            "section. With --json, or without a terminal, it prints once and exits.",
            "top --interval 250ms");
    AddPoolOption(top);
    AddValue(top, "--interval", options_.interval, "DURATION", CheckInterval,
             "How often to ask the daemon; at least 100ms")
        ->capture_default_str();

    CLI::App& watch =
        Add(app_, "watch", "Print each change of a lease's state", WatchEvents,
            "One line per event, also with --json. It says on standard error when it has begun\n"
            "to listen, and exits with 1 if the daemon goes away.",
            "watch --tenant uid:1000 --json");
    AddJobFilters(watch);
    AddValue(watch, "--count", options_.count, "N", CheckPositive<std::uint64_t>,
             "Exit after this many events");
  }

  void AddHistory() {
    CLI::App& history =
        Add(app_, "history", "Show past waits, refusals, switches and deaths", ShowHistory,
            "The daemon keeps the latest entries in memory, so a restart clears them.\n"
            "BEHIND is the job that held the most memory when a wait began. A hold is a time\n"
            "in which a job had memory in a pool: only --kind hold and a timeline show those.",
            "history --since 12h --kind wait --longer-than 10s");
    AddJobFilters(history);
    history.add_option("--timeline", options_.timeline, "Write a timeline for Perfetto instead")
        ->type_name("FILE");
    AddPidFilter(history, "Only this process");
    OneOf(history.add_option("--kind", options_.kinds, "Only this kind; may be repeated")
              ->allow_extra_args(false),
          "wait|refusal|suspend|resume|death|hold");
    AddValue(history, "--since", options_.since, "DURATION", ParseDuration,
             "Only what ended at most this long ago");
    AddValue(history, "--longer-than", options_.longer_than, "DURATION", ParseDuration,
             "Only what took at least this long");
  }

  void AddReclaiming() {
    CLI::App& revoke =
        Add(app_, "revoke", "Ask processes to free their memory", Revoke,
            "Give ids, or filters. Memory is never taken from a live process: it comes back\n"
            "when the process frees it or dies. If one id is refused, the others are still\n"
            "revoked and the exit status is 3. It is 0 if the filters match nothing.",
            "revoke --job rollout --pool gpu");
    AddValue(revoke, "ids", options_.ids, "ID", CheckPositive<std::uint64_t>,
             "The leases, as commpoolctl leases shows them");
    AddJobFilters(revoke);
    AddPidFilter(revoke);

    CLI::App& drain =
        Add(app_, "drain", "Empty pools, as before maintenance", Drain,
            "A drained pool refuses new processes until --undo. Those that already hold memory\n"
            "in it can finish. If --wait runs out, it shows them and exits with 4.",
            "drain GPU-5f3a --revoke --wait 5m");
    AddPools(drain, "pools", "The pools; by default all of them");
    AddPoolOption(drain, "The same, as an option");
    drain.add_flag("--revoke", options_.revoke, "Also revoke every lease, and refuse holders too");
    AddValue(drain, "--wait", options_.wait, "DURATION", ParseDuration,
             "Wait this long for the pools to be empty");
    drain.add_flag("--undo", options_.undo, "Open the pools again");
  }

  void AddQuotas() {
    CLI::App& quota = Add(app_, "quota", "Show, set or clear tenants' quotas", ListQuotas,
                          "Alone, it is the same as quota list.", "quota set uid:1000 25%");
    CLI::App& list = Add(quota, "list", "Show the quotas in force", ListQuotas,
                         "SOURCE is config for the daemon's file, and live for quota set.",
                         "quota list --tenant uid:1000");
    for (CLI::App* level : {&quota, &list}) {
      AddPoolOption(*level);
      AddTenantFilter(*level);
    }

    CLI::App& set =
        Add(quota, "set", "Set the most that a tenant may hold in a pool", SetQuota,
            "The tenant '*' sets the default for tenants without a quota. Lowering a quota\n"
            "frees no memory that is in use. It survives restarts, until quota clear.",
            "quota set uid:1000/slurm:4242 8GiB");
    AddValue(set, "tenant", options_.tenant, "TENANT", CheckName, "Such as uid:1000")->required();
    AddValue(set, "limit", options_.limit, "SIZE|PERCENT", CheckedLimit,
             "A size, or a percentage of the pool's limit")
        ->required();
    AddPoolOption(set, "By default each GPU, or host if there is none");

    CLI::App& clear =
        Add(quota, "clear", "Undo quota set", ClearQuota,
            "Exits with 0 if there was no quota, and with 3 for one from the config file.",
            "quota clear uid:1000/slurm:4242");
    AddValue(clear, "tenant", options_.tenant, "TENANT", CheckName, "Such as uid:1000")->required();
    AddPoolOption(clear, "By default every pool");
  }

  void AddShares() {
    CLI::App& share = Add(app_, "share", "Show or change which tenants share names", ListShares,
                          "Alone, it is the same as share list.", "share add uid:1000 uid:1001");
    CLI::App& list = Add(share, "list", "Show the pairs of tenants that share names", ListShares,
                         "SOURCE is config for the daemon's file, and live for share add.",
                         "share list --tenant uid:1000");
    for (CLI::App* level : {&share, &list}) AddTenantFilter(*level);

    CLI::App& add =
        Add(share, "add", "Let two tenants use each other's named buffers", AddShare,
            "It applies in every pool, and survives restarts. Undo it with share remove.",
            "share add uid:1000 uid:1001");
    CLI::App& remove = Add(share, "remove", "Undo share add", RemoveShare,
                           "What is open stays open. Exits with 3 if they share no names.",
                           "share remove uid:1000 uid:1001");
    for (CLI::App* command : {&add, &remove}) {
      AddValue(*command, "tenant", options_.tenant, "TENANT", CheckName, "One tenant")->required();
      AddValue(*command, "other", options_.other_tenant, "TENANT", CheckName, "The other")
          ->required();
    }
  }

  void AddTools() {
    Add(app_, "doctor", "Check this node, and say what to do", Doctor,
        "Checks the sockets, permissions, the PID namespace, versions, who uses each GPU,\n"
        "the driver, the re-export probe and NCCL's settings. Run it as the trainer's\n"
        "user, in its environment; it needs neither control.sock nor a daemon. Exits with\n"
        "1 if it finds a problem, and with 0 for warnings alone.",
        "doctor");

    const auto launch = [this](const Options& options) {
      return (options.turns ? RunInTurns : RunWithDaemon)(options, daemon_flags_.ToArguments(),
                                                          command_);
    };
    CLI::App& run =
        Add(app_, "run", "Run a command with a private daemon, or in turns on the GPU", launch,
            "Sets COMMPOOL_DIR for the command, and exits with its status. DIR is a new\n"
            "temporary one by default. It is named on standard error, as JSON with --json.",
            "run --auto -- torchrun --nproc-per-node 2 train.py");
    run.add_flag("--auto", options_.automatic,
                 "Use commpool in each FSDP2 or DDP model that it trains.\n"
                 "Options follow an =, as in --auto=registration=symmetric");
    CLI::Option* turns =
        run.add_flag("--turns", options_.turns,
                     "Share the GPUs: its PyTorch jobs take turns with others.\n"
                     "It uses the node's daemon, or one for all your --turns commands");
    run.add_option("--priority", options_.priority, "With --turns, a higher one waits less")
        ->type_name("N")
        ->needs(turns);
    run.add_option("--timeline", options_.timeline, "At the end, write a timeline for Perfetto")
        ->type_name("FILE");
    daemon_flags_.AddTo(run);
    run.add_option("command", command_, "The command and its arguments, after --")->type_name("");

    const auto print = [this](const Options& options) {
      const std::string script = CompletionScript(shell_);
      std::cout << (options.json ? JsonLine({{"shell", shell_}, {"script", script}}) : script);
      return kDone;
    };
    CLI::App& completion =
        Add(app_, "completion", "Print a shell's completion script", print,
            "The .deb installs these. Otherwise, save one and source it in your profile.",
            "completion bash > ~/.commpoolctl.bash");
    OneOf(completion.add_option("shell", shell_, "The shell")->required(), "bash|fish|zsh");
  }

  CLI::App app_{"Shows and manages who holds a node's pooled memory.", "commpoolctl"};
  std::map<const CLI::App*, Action> actions_;
  Options options_;
  PoolFlags daemon_flags_;
  std::vector<std::string> command_;
  std::string shell_;
};

}  // namespace
}  // namespace commpool::daemon::ctl

int main(int argc, char** argv) {
  namespace ctl = commpool::daemon::ctl;
  try {
    ctl::UseUtf8();
    const int status = ctl::CommandLine().Run(argc, argv);
    if (std::cout.flush()) return status;
    ctl::Complain("cannot write to standard output");
  } catch (const ctl::Refusal& refusal) {
    ctl::Complain(refusal.what());
    return ctl::kRefused;
  } catch (const std::exception& error) {
    ctl::Complain(error.what());
  }
  return ctl::kFailed;
}
