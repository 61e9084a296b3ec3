// Asks a driver the questions that commpool's design rests on, and logs every result code.
//
//   gpu_probe [EXPERIMENT]
//
// Whatever a finding says, it is no failure. The probe fails if something that commpool relies on
// does not hold. Each experiment has a process of its own, so a hang or a crash ends only that one.
#include "tests/gpu/probe_tools.h"

namespace commpool::probe {
namespace {

int RunAll() {
  using std::string_view_literals::operator""sv;
  int status = 0;
  for (const char* experiment : {"card", "reexport", "no-context", "recognize", "orphan", "zeroed",
                                 "read-only", "window", "imported-window", "two-ranks"}) {
    // Two ask what a driver does with a call that the simulated one counts as a mistake.
    const bool provokes = experiment == "read-only"sv || experiment == "imported-window"sv;
    const testing::Environment excused = {{"COMMPOOL_SIM_VIOLATIONS", "/dev/null"}};
    if (Child(experiment, provokes ? excused : testing::Environment()).Succeeds()) continue;
    Finding("experiment ", experiment, " FAILED");
    status = 1;
  }
  return status;
}

void RunRole(const std::string& name) {
  Roles roles = MemoryRoles();
  roles.merge(NcclRoles());
  if (!roles.contains(name)) throw Failure(Code::kInvalidArgument, "no experiment named ", name);
  Log("== ", name);
  roles.at(name)();
}

}  // namespace
}  // namespace commpool::probe

int main(int argc, char** argv) try {
  if (argc < 2) return commpool::probe::RunAll();
  commpool::probe::RunRole(argv[1]);
  return 0;
} catch (const std::exception& error) {
  commpool::probe::LogLine(error.what());
  return 1;
}
