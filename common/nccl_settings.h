// What makes NCCL accept a registration and then not use it.
#pragma once

#include <vector>

namespace commpool {

struct NcclUse {
  bool windows = false;  // ncclCommWindowRegister, not ncclCommRegister.
  bool several_nodes = false;
  int version = 0;  // As ncclGetVersion gives it.
};

// Whether NCCL registers the buffers of a captured collective by itself.
bool RegistersInGraphs();

// Judges this process's environment. Each text says what is wrong and what to do, and lives for
// ever.
std::vector<const char*> RegistrationObstacles(const NcclUse& use);

}  // namespace commpool
