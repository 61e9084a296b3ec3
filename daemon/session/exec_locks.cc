#include "daemon/session/exec_locks.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/posix.h"

namespace commpool::daemon {

ExecLock ExecLocks::Find(std::uint64_t offset) const {
  const std::optional<Byte> byte = Look(offset);
  return byte && byte->locked ? ExecLock{byte->inode, offset} : ExecLock{};
}

// A file that has been made again has none of the old one's locks, and so says nothing.
bool ExecLocks::IsReleased(ExecLock lock) const {
  const std::optional<Byte> byte = Look(lock.offset);
  return byte && byte->inode == lock.inode && !byte->locked;
}

std::optional<ExecLocks::Byte> ExecLocks::Look(std::uint64_t offset) const {
  if (offset == 0) return std::nullopt;
  const Fd file(::open(file_.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  struct flock lock{.l_type = F_WRLCK, .l_start = static_cast<off_t>(offset), .l_len = 1};
  if (!file || ::fstat(file.get(), &status) != 0 || ::fcntl(file.get(), F_OFD_GETLK, &lock) != 0) {
    return std::nullopt;
  }
  return Byte{status.st_ino, lock.l_type != F_UNLCK};
}

}  // namespace commpool::daemon
