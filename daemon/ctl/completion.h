// Shell completion. The scripts in daemon/completions only ask `commpoolctl __complete WORD...`, so
// they cannot fall behind the command line.
#pragma once

#include <string>
#include <vector>

namespace commpool::daemon::ctl {

// An option, or a positional argument.
struct Parameter {
  std::string name;  // "--pool". Empty for a positional.
  std::string type;  // As --help shows it: "POOL", or the choices as "a|b". Empty for a flag.
  bool repeats = false;
};

struct Grammar {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Grammar> commands;
};

// What the last of `words`, which follow the program's name, could become: one a line. The single
// line ":files" or ":commands" leaves it to the shell. Pools, tenants, jobs and ids come from the
// daemon if it answers at once.
std::string Complete(const Grammar& program, const std::vector<std::string>& words);

// REQUIRES: `shell` is "bash", "fish" or "zsh".
std::string CompletionScript(const std::string& shell);

}  // namespace commpool::daemon::ctl
