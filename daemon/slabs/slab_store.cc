#include "daemon/slabs/slab_store.h"

#include <sys/resource.h>

#include <algorithm>
#include <memory>

namespace commpool::daemon {
namespace {

// Slabs never take the last fds, so that an operator can still connect and see who has the rest.
// The kernel gives out the lowest free number, so a high one means that few are left.
void CheckFdsAreLeft(const Fd& newest) {
  rlimit limit{};
  CheckErrno(::getrlimit(RLIMIT_NOFILE, &limit), "cannot read the limit on open files");
  const rlim_t spare = std::min<rlim_t>(limit.rlim_cur / 4, 256);
  if (static_cast<rlim_t>(newest.get()) + spare >= limit.rlim_cur) {
    throw Failure(Code::kOutOfMemory, "each slab takes an fd, and the daemon is near its limit of ",
                  limit.rlim_cur, " open files");
  }
}

}  // namespace

void SlabStore::Create(SlabId slab, const Device& device, Bytes size,
                       std::function<void(const std::optional<Failure>&)> done) {
  creators_.Post([this, slab, &device, size, done = std::move(done)] {
    try {
      auto fd = std::make_shared<Fd>(device.CreateSlab(size));
      CheckFdsAreLeft(*fd);
      loop_.Post([this, slab, fd, done] {
        Adopt(slab, std::move(*fd));
        done(std::nullopt);
      });
    } catch (const Failure& failure) {
      loop_.Post([failure, done] { done(failure); });
    }
  });
}

int SlabStore::Find(SlabId slab) const {
  const auto found = fds_.find(slab);
  return found == fds_.end() ? -1 : found->second.get();
}

void SlabStore::Free(SlabId slab, Task done) {
  auto entry = fds_.extract(slab);
  Close(entry ? std::move(entry.mapped()) : Fd(), std::move(done));
}

void SlabStore::Discard(Fd fd) {
  if (fd) Close(std::move(fd), nullptr);
}

void SlabStore::Close(Fd fd, Task done) {
  closers_.Post([this, fd = std::make_shared<Fd>(std::move(fd)), done = std::move(done)] {
    *fd = Fd();
    if (done) loop_.Post(done);
  });
}

}  // namespace commpool::daemon
