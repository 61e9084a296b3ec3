#include "client/src/advice.h"

#include <array>
#include <atomic>
#include <cstdio>

#include "common/nccl_settings.h"

namespace commpool::client {
namespace {

std::atomic<commpool_warning_handler> warning_handler{nullptr};

// With no lock, which a forked child could inherit held.
bool IsNew(const char* obstacle) {
  static std::array<std::atomic<const char*>, 16> reported;
  for (std::atomic<const char*>& slot : reported) {
    const char* found = nullptr;
    if (slot.compare_exchange_strong(found, obstacle)) return true;
    if (found == obstacle) return false;
  }
  return true;
}

}  // namespace

void SetWarningHandler(commpool_warning_handler handler) { warning_handler = handler; }

void AdviseOnRegistration(Mode mode, int nccl_version, bool several_nodes) {
  const NcclUse use{mode != Mode::kLocal, several_nodes, nccl_version};
  for (const char* obstacle : RegistrationObstacles(use)) {
    if (!IsNew(obstacle)) continue;
    if (const commpool_warning_handler handler = warning_handler) {
      handler(obstacle);
    } else {
      std::fprintf(stderr, "commpool: warning: %s\n", obstacle);
    }
  }
}

}  // namespace commpool::client
