// What `commpoolctl doctor` has to say about one thing.
#pragma once

#include <array>
#include <string>
#include <vector>

namespace commpool::daemon::ctl {

enum class Verdict {
  kOk,
  kNote,     // Nothing is known to be wrong: the check does not apply, or cannot be made from here.
  kWarning,  // Jobs run, but lose something.
  kProblem,  // Jobs fail, or the node is open to abuse.
};

inline const char* Name(Verdict verdict) {
  return std::array{"ok", "note", "warning", "problem"}.at(static_cast<std::size_t>(verdict));
}

struct Finding {
  std::string check;
  Verdict verdict;
  std::string detail;
  std::string advice;  // What to do. Never empty for a warning or a problem.
};

using Findings = std::vector<Finding>;

}  // namespace commpool::daemon::ctl
