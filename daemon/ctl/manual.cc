#include "daemon/ctl/manual.h"

#include <absl/strings/str_replace.h>

#include "common/failure.h"
#include "daemon/config/flags.h"
#include "daemon/ctl/completion.h"

namespace commpool::daemon::ctl {
namespace {

// All of `app`'s but those that `common` has too.
std::string OptionsOf(const CLI::App& app, const CLI::App* common) {
  std::string text;
  for (const CLI::Option* option : app.get_options()) {
    if (common != nullptr && common->get_option_no_throw(option->get_name()) != nullptr) continue;
    const std::string type = TypeOf(*option);
    const std::string term = option->get_positional()
                                 ? Cat(".I ", type.empty() ? option->get_name() : type)
                                 : Cat(".BI ", option->get_name(), " \" ", type, "\"");
    const std::string& fallback = option->get_default_str();
    text += Cat(".TP\n", term, "\n", option->get_description(), ".\n",
                fallback.empty() ? "" : Cat("Default: ", fallback, ".\n"));
  }
  return text;
}

// A section for each command below `app`.
std::string CommandsOf(const CLI::App& root, const CLI::App& app, const std::string& path) {
  std::string text;
  for (const CLI::App* command : app.get_subcommands({})) {
    const std::string name = path + command->get_name();
    const std::string notes = absl::StrReplaceAll(command->get_footer(),
                                                  {{"\n\nExample:\n  ", "\n.PP\nExample:\n.br\n"}});
    text += Cat(".SS ", name, "\n", command->get_description(), ".\n", notes, "\n",
                OptionsOf(*command, &root), CommandsOf(root, *command, name + " "));
  }
  return text;
}

}  // namespace

std::string FillManPage(const std::string& page, const CLI::App& commpoolctl) {
  CLI::App commpoold;
  DaemonFlags flags;
  flags.AddTo(commpoold);
  const auto roff = [](const auto& text) { return absl::StrReplaceAll(text, {{"-", "\\-"}}); };
  return absl::StrReplaceAll(page,
                             {{"@COMMANDS@\n", roff(CommandsOf(commpoolctl, commpoolctl, ""))},
                              {"@OPTIONS@\n", roff(OptionsOf(commpoold, nullptr))}});
}

}  // namespace commpool::daemon::ctl
