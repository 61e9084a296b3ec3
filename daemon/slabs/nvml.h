// NVIDIA's management library, which is loaded at run time and needs no CUDA context.
#pragma once

#include <string>

#include "daemon/ledger/card.h"

namespace commpool::daemon {

// One GPU. Every call may block, and throws Failure if NVML does not answer. Thread-safe.
class Nvml {
 public:
  explicit Nvml(const std::string& uuid);

  // The N of /dev/nvidiaN. CUDA does not tell it, and it is not the ordinal.
  unsigned MinorNumber() const;

  CardReading Read() const;

 private:
  template <typename... Arguments>
  int Try(const char* name, Arguments... arguments) const;
  template <typename... Arguments>
  void Call(const char* name, Arguments... arguments) const;
  std::map<int, Bytes> UsedByProcess() const;

  void* library_;
  void* device_ = nullptr;
};

}  // namespace commpool::daemon
