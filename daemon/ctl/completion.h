// Shell completion. The scripts in daemon/completions only ask `commpoolctl __complete WORD...`, so
// they cannot fall behind the command line.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

namespace commpool::daemon::ctl {

// The name of an option's value, as --help shows it: "POOL", or choices as "a|b". Empty for a flag.
inline std::string TypeOf(const CLI::Option& option) {
  return option.get_items_expected_max() > 0 ? option.get_type_name() : "";
}

// What the last of `words`, which follow the program's name, could become: one a line. The single
// line ":files" or ":commands" leaves it to the shell. Pools, tenants, jobs and ids come from the
// daemon if it answers at once.
std::string Complete(const CLI::App& program, const std::vector<std::string>& words);

// REQUIRES: `shell` is "bash", "fish" or "zsh".
std::string CompletionScript(const std::string& shell);

}  // namespace commpool::daemon::ctl
