// What CUDA IPC's handles are made of.
#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <cstring>

#include "common/posix.h"

namespace commpool::sim {

// Names a file that a process has open, and a place in it.
struct IpcName {
  static IpcName Of(int fd, std::uint64_t index = 0);

  template <typename Handle>
  static IpcName In(const Handle& handle) {
    IpcName name{};
    std::memcpy(&name, handle.reserved, sizeof name);
    return name;
  }

  template <typename Handle>
  void PutIn(Handle& handle) const {
    static_assert(sizeof *this <= sizeof handle.reserved);
    handle = {};
    std::memcpy(handle.reserved, this, sizeof *this);
  }

  // Refuses in the process that made the name, and once that process has closed the file.
  Fd Open() const;

  auto operator<=>(const IpcName&) const = default;

  pid_t pid;
  int fd;
  ino_t inode;
  std::uint64_t index;
};

}  // namespace commpool::sim
