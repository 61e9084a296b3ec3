#include "tests/sim/driver/ipc.h"

#include <cuda.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "tests/sim/driver/core.h"

namespace commpool::sim {

IpcName IpcName::Of(int fd, std::uint64_t index) {
  struct stat file{};
  CheckErrno(::fstat(fd, &file), "fstat");
  return {::getpid(), fd, file.st_ino, index};
}

// The number may have gone to another file, so that is looked at before it is opened.
Fd IpcName::Open() const {
  if (pid == ::getpid()) throw Refusal{CUDA_ERROR_INVALID_CONTEXT};
  const Fd place(::open(Cat("/proc/", pid, "/fd/", fd).c_str(), O_PATH | O_CLOEXEC));
  if (!place || Of(place.get()).inode != inode) throw Refusal{CUDA_ERROR_INVALID_HANDLE};
  const std::string path = Cat("/proc/self/fd/", place.get());
  return Fd(CheckErrno(::open(path.c_str(), O_RDWR | O_CLOEXEC), "cannot open an IPC handle"));
}

}  // namespace commpool::sim
