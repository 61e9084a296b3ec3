#include <sys/mman.h>

#include "client/src/mapping.h"
#include "client/src/process.h"

namespace commpool::client {
namespace {

class HostMapping final : public Mapping {
 public:
  HostMapping(void* data, Bytes size) : data_(data), size_(size) {}
  ~HostMapping() override { ::munmap(data_, size_); }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }

 private:
  void* data_;
  Bytes size_;
};

}  // namespace

std::unique_ptr<Mapping> MapHostSlab(int fd, Bytes size) {
  auto no_fork = HoldOffFork();
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) throw ErrnoFailure(errno, "cannot map a slab of ", FormatBytes(size));
  auto mapping = std::make_unique<HostMapping>(data, size);
  CheckErrno(::madvise(data, size, MADV_DONTFORK), "cannot hide a slab from forked children");
  no_fork.unlock();

  // Touching the pages here charges them to this process's cgroup, not the daemon's. A read fault
  // maps many pages at once and, on shared memory, leaves them writable. Before Linux 5.14 this is
  // EINVAL, and the pages come in on first use.
  if (::madvise(data, size, MADV_POPULATE_READ) < 0 && errno != EINVAL) {
    throw ErrnoFailure(errno == EFAULT ? ENOMEM : errno, "cannot fill a slab of ",
                       FormatBytes(size));
  }
  return mapping;
}

}  // namespace commpool::client
