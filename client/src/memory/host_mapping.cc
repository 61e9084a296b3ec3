#include <sys/mman.h>

#include "client/src/base/process.h"
#include "client/src/memory/mapping.h"

namespace commpool::client {
namespace {

class HostMapping final : public Mapping {
 public:
  HostMapping(void* data, Bytes size, Access access) : data_(data), size_(size), access_(access) {}
  ~HostMapping() override { ::munmap(data_, size_); }

  std::byte* data() const override { return static_cast<std::byte*>(data_); }

  // Touching the pages here charges them to this process's cgroup, not the daemon's. A read fault
  // maps many pages at once and, on shared memory, leaves them writable. Before Linux 5.14 this is
  // EINVAL, and the pages come in on first use.
  void Fill(Bytes offset, Bytes size) override {
    if (::madvise(data() + offset, size, MADV_POPULATE_READ) < 0 && errno != EINVAL) {
      throw ErrnoFailure(errno == EFAULT ? ENOMEM : errno, "cannot fill a slab of ",
                         FormatBytes(size_));
    }
  }

  void Revert(Bytes offset, Bytes size) noexcept override {
    if (access_ == Access::kRead) ::madvise(data() + offset, size, MADV_DONTNEED);
  }

 private:
  void* data_;
  Bytes size_;
  Access access_;
};

}  // namespace

std::unique_ptr<Mapping> MapHostSlab(int fd, Bytes size, Access access) {
  const auto no_fork = HoldOffFork();
  const int flags = access == Access::kWrite ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (data == MAP_FAILED) throw ErrnoFailure(errno, "cannot map a slab of ", FormatBytes(size));
  auto mapping = std::make_unique<HostMapping>(data, size, access);
  CheckErrno(::madvise(data, size, MADV_DONTFORK), "cannot hide a slab from forked children");
  return mapping;
}

}  // namespace commpool::client
