#include "client/src/session/exec_lock.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "client/src/base/process.h"
#include "common/random.h"

namespace commpool::client {

// The mapping keeps the open file, and so the lock, once the fd is closed. A forked child gets
// neither.
ExecLock::ExecLock(const std::filesystem::path& file) {
  const auto offset = static_cast<off_t>(RandomId() >> 2 | 1);
  struct flock lock{.l_type = F_RDLCK, .l_start = offset, .l_len = 1};
  const auto no_fork = HoldOffFork();
  const Fd fd(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd || ::fcntl(fd.get(), F_OFD_SETLK, &lock) != 0) return;
  void* const mapping = ::mmap(nullptr, 1, PROT_NONE, MAP_SHARED, fd.get(), 0);
  if (mapping == MAP_FAILED) return;
  mapping_ = mapping;
  if (::madvise(mapping_, 1, MADV_DONTFORK) == 0) offset_ = offset;
}

ExecLock::~ExecLock() {
  if (mapping_ != nullptr) ::munmap(mapping_, 1);
}

}  // namespace commpool::client
