#include "common/nccl_settings.h"

#include <strings.h>

#include <cstdlib>
#include <cstring>

#include "common/posix.h"

namespace commpool {
namespace {

// As NCCL reads its numeric settings.
long long Setting(const char* name, long long otherwise) {
  const char* text = std::getenv(name);
  if (text == nullptr) return otherwise;
  char* end = nullptr;
  const long long value = std::strtoll(text, &end, 0);
  return end == text ? otherwise : value;
}

// A list of protocols, or after "^" of those to leave out. One for each collective is not judged.
bool SimpleProtocolIsOff() {
  const std::string protocols = Environment("NCCL_PROTO");
  if (protocols.empty() || protocols.find(':') != std::string::npos) return false;
  return protocols.starts_with('^') == (::strcasestr(protocols.c_str(), "simple") != nullptr);
}

// As ranks must that share a GPU.
bool PosesAsHostOverSockets() {
  return std::getenv("NCCL_HOSTID") != nullptr &&
         ::strcasecmp(Environment("NCCL_NET").c_str(), "Socket") == 0;
}

struct Cause {
  bool holds;
  const char* message;
};

}  // namespace

bool RegistersInGraphs() { return Setting("NCCL_GRAPH_REGISTER", 1) != 0; }

std::vector<const char*> RegistrationObstacles(const NcclUse& use) {
  const bool local = !use.windows;
  const Cause causes[] = {
      {local && Setting("NCCL_LOCAL_REGISTER", 1) == 0,
       "NCCL_LOCAL_REGISTER=0 makes NCCL skip every registration: unset it"},
      {local && Setting("NCCL_P2P_USE_CUDA_MEMCPY", 0) != 0,
       "NCCL_P2P_USE_CUDA_MEMCPY=1 makes NCCL skip every registration: unset it"},
      {local && Setting("NCCL_CUMEM_ENABLE", 1) == 0,
       "NCCL_CUMEM_ENABLE=0 makes NCCL accept local registrations and then copy: unset it"},
      {local && !use.several_nodes && Setting("NCCL_P2P_DISABLE", 0) != 0,
       "NCCL_P2P_DISABLE=1 makes NCCL copy registered buffers through the host: unset it"},
      {local && PosesAsHostOverSockets(),
       "NCCL_HOSTID with NCCL_NET=Socket sends data through sockets, which copy registered buffers "
       "like any others: give each rank a GPU, and unset both"},
      {local && SimpleProtocolIsOff(),
       "NCCL_PROTO leaves out Simple, and the other protocols copy registered buffers like any "
       "others"},
      {local && use.several_nodes && Setting("NCCL_PXN_DISABLE", 0) == 0,
       "the ranks are on several nodes, and where NCCL routes through another GPU (PXN) it does "
       "not use registered buffers on the network: NCCL_PXN_DISABLE=1 turns that off"},
      {!local && Setting("NCCL_WIN_ENABLE", 1) == 0,
       "NCCL_WIN_ENABLE=0 makes NCCL accept windows and never use them: unset it"},
      {!local && Setting("NCCL_CUMEM_ENABLE", 1) == 0,
       "NCCL_CUMEM_ENABLE=0 makes NCCL accept windows and never use them: unset it"},
      {!local && use.several_nodes && use.version < 22902,
       "the ranks are on several nodes, and before 2.29.2 NCCL's symmetric kernels run within one: "
       "use local registration or a newer NCCL"},
  };
  std::vector<const char*> obstacles;
  for (const Cause& cause : causes) {
    if (cause.holds) obstacles.push_back(cause.message);
  }
  return obstacles;
}

}  // namespace commpool
