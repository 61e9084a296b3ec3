#include "daemon/ctl/completion.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "common/failure.h"
#include "common/paths.h"
#include "daemon/ctl/control_client.h"
#include "daemon/ctl/table.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

using Words = std::set<std::string>;

constexpr std::chrono::seconds kCompletionTimeout(2);

// Any user can name a job, and the shell puts a candidate on root's command line as it is.
bool IsInert(const std::string& word) {
  return !word.empty() && std::ranges::all_of(word, [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_.:/@+").find(static_cast<char>(letter)) != std::string_view::npos;
  });
}

Words AskDaemon(const std::string& dir, const std::string& type) {
  const Control control(dir, kCompletionTimeout);
  Words words;
  if (type == "POOL") {
    const v1::ListPoolsResponse pools = control.List(v1::ListPoolsRequest());
    for (const v1::Pool& pool : pools.pools()) words.insert(ShortName(pool.name()));
    if (pools.pools_size() > 1) words.insert("gpu");
    return words;
  }
  const v1::ListLeasesResponse leases = control.List(v1::ListLeasesRequest());
  for (const v1::Lease& lease : leases.leases()) {
    if (type == "ID") words.insert(Cat(lease.id()));
    if (type == "JOB") words.insert(lease.job());
    if (type == "TENANT") words.insert(lease.tenant());
    if (type != "PID") continue;
    for (const std::int32_t pid : Pids(lease)) words.insert(Cat(pid));
  }
  if (type == "TENANT") {
    const v1::ListQuotasResponse quotas = control.List(v1::ListQuotasRequest());
    for (const v1::Quota& quota : quotas.quotas()) words.insert(quota.tenant());
  }
  // These would pass for an option, or for a word to the script.
  std::erase_if(words, [](const std::string& word) { return word.find_first_of("-:") == 0; });
  return words;
}

Words Values(const std::string& dir, const std::string& type) {
  if (Words{"POOL", "ID", "JOB", "TENANT", "PID"}.contains(type)) {
    try {
      return AskDaemon(dir, type);
    } catch (const Failure&) {
      return {};  // The middle of a command line is no place for an error.
    }
  }
  return absl::StrSplit(type, '|', [](absl::string_view part) {
    return !part.empty() && std::islower(part.front()) != 0;
  });
}

// Where a command line stands after some of its words.
struct Position {
  const CLI::App* command;
  std::string dir = DefaultDir();
  const CLI::Option* awaited = nullptr;  // The option whose value comes next.
  std::size_t positionals = 0;

  const CLI::Option* Option(const std::string& name) const {
    const CLI::Option* found = command->get_option_no_throw(name);
    return found == nullptr || TypeOf(*found).empty() ? nullptr : found;
  }

  const CLI::Option* NextPositional() const {
    std::size_t index = 0;
    for (const CLI::Option* option : command->get_options(&CLI::Option::get_positional)) {
      if (option->get_items_expected_max() > 1 || index++ == positionals) return option;
    }
    return nullptr;
  }

  void Take(const std::string& word) {
    const auto next =
        command->get_subcommands([&](const CLI::App* each) { return each->get_name() == word; });
    if (const CLI::Option* option = std::exchange(awaited, nullptr)) {
      if (option->get_name() == "--dir") dir = word;
    } else if (word.starts_with('-')) {
      const std::size_t equals = word.find('=');
      awaited = Option(word.substr(0, equals));
      if (awaited != nullptr && equals != std::string::npos) Take(word.substr(equals + 1));
    } else if (!next.empty()) {
      command = next.front();
    } else {
      ++positionals;
    }
  }
};

}  // namespace

std::string Complete(const CLI::App& program, const std::vector<std::string>& words) {
  if (words.empty()) return "";
  Position position{&program};
  for (std::size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "--" && position.command->get_name() == "run") {
      return i + 2 == words.size() ? ":commands\n" : ":files\n";
    }
    position.Take(words[i]);
  }

  const std::string& typed = words.back();
  std::string lead;  // "--pool=", if the value is in the same word.
  if (const std::size_t equals = typed.find('=');
      typed.starts_with("--") && equals != std::string::npos) {
    lead = typed.substr(0, equals + 1);
    position.awaited = position.Option(typed.substr(0, equals));
  }

  Words candidates;
  if (position.awaited == nullptr && typed.starts_with('-')) {
    for (const CLI::Option* option : position.command->get_options())
      candidates.insert(option->get_name());
  } else if (const CLI::Option* value =
                 position.awaited ? position.awaited : position.NextPositional()) {
    if (TypeOf(*value) == "DIR" || TypeOf(*value) == "FILE") return ":files\n";
    candidates = Values(position.dir, TypeOf(*value));
  } else {
    for (const CLI::App* command : position.command->get_subcommands({}))
      candidates.insert(command->get_name());
  }

  std::vector<std::string> lines;
  for (const std::string& candidate : candidates) {
    if (IsInert(candidate) && (lead + candidate).starts_with(typed))
      lines.push_back(lead + candidate);
  }
  return JoinLines(lines);
}

}  // namespace commpool::daemon::ctl
