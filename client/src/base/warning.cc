#include "client/src/base/warning.h"

#include <array>
#include <atomic>
#include <cstdio>

namespace commpool::client {
namespace {

std::atomic<WarningHandler> warning_handler{nullptr};

// With no lock, which a forked child could inherit held.
bool IsNew(const char* text) {
  static std::array<std::atomic<const char*>, 32> reported;
  for (std::atomic<const char*>& slot : reported) {
    const char* found = nullptr;
    if (slot.compare_exchange_strong(found, text)) return true;
    if (found == text) return false;
  }
  return true;
}

}  // namespace

void SetWarningHandler(WarningHandler handler) { warning_handler = handler; }

void WarnOnce(const char* text) {
  if (IsNew(text)) Warn(text);
}

void Warn(const char* text) {
  if (const WarningHandler handler = warning_handler) {
    handler(text);
  } else {
    std::fprintf(stderr, "commpool: warning: %s\n", text);
  }
}

}  // namespace commpool::client
