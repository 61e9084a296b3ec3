// Asks a driver the questions that commpool's design and the simulated GPU rest on.
//
//   gpu_probe [EXPERIMENT]
//
// Whatever an answer says, it is no failure. The probe fails if something that commpool relies on
// does not hold. Each experiment has a process of its own, so a hang or a crash ends only that one.
#include <algorithm>

#include "tests/gpu/probe_tools.h"

namespace commpool::probe {
namespace {

Roles AllRoles() {
  Roles all;
  for (const Roles& some : {MemoryRoles(), NcclRoles(), CallRoles(), LinkRoles(), CostRoles()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

int RunAll() {
  int status = 0;
  for (const Role& role : AllRoles()) {
    testing::Environment for_the_simulation;
    if (role.kind == Kind::kHelper) continue;
    if (role.kind == Kind::kMistake) for_the_simulation["COMMPOOL_SIM_VIOLATIONS"] = "/dev/null";
    if (role.kind == Kind::kTiming) for_the_simulation["COMMPOOL_SIM_HOLLOW"] = "1";
    if (Child(role.name, for_the_simulation).Succeeds()) continue;
    Record("checks", "probe: " + role.name, "FAILED");
    status = 1;
  }
  return status;
}

void RunRole(const std::string& name) {
  const Roles roles = AllRoles();
  const auto role = std::ranges::find(roles, name, &Role::name);
  if (role == roles.end()) throw Failure(Code::kInvalidArgument, "no experiment named ", name);
  Log("== ", name);
  role->run();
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
