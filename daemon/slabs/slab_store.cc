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
      auto entry = std::make_shared<Entry>(Entry{device.CreateSlab(size)});
      CheckFdsAreLeft(entry->fd);
      entry->inode = device.InodeOf(entry->fd.get());
      loop_.Post([this, slab, entry = std::move(entry), done] {
        slabs_[slab] = std::move(*entry);
        done(std::nullopt);
      });
    } catch (const Failure& failure) {
      loop_.Post([failure, done] { done(failure); });
    }
  });
}

void SlabStore::Check(SlabId slab, const Device& device, Bytes size, Fd fd,
                      std::function<void(Fd&, const std::optional<Failure>&)> done) {
  creators_.Post([this, &device, size, inode = Inode(slab), done = std::move(done),
                  fd = std::make_shared<Fd>(std::move(fd))] {
    std::optional<Failure> wrong;
    try {
      *fd = device.Recognize(std::move(*fd), size, inode);
    } catch (const Failure& failure) {
      wrong = failure;
    }
    loop_.Post([this, fd, wrong, done] {
      done(*fd, wrong);
      Discard(std::move(*fd));
    });
  });
}

void SlabStore::AdoptDoor(SlabId slab, Fd door) {
  const auto found = slabs_.find(slab);
  if (found != slabs_.end()) std::swap(found->second.door, door);
  Discard(std::move(door));
}

void SlabStore::Free(SlabId slab, Task done) {
  CloseDoor(slab);
  auto entry = slabs_.extract(slab);
  Close(entry ? std::move(entry.mapped().fd) : Fd(), std::move(done));
}

void SlabStore::Relieve() {
  creators_.Relieve();
  closers_.Relieve();
}

const SlabStore::Entry& SlabStore::EntryOf(SlabId slab) const {
  static const Entry none;
  const auto found = slabs_.find(slab);
  return found == slabs_.end() ? none : found->second;
}

void SlabStore::Discard(Fd fd) {
  if (!fd) return;
  ++backlog_;
  Close(std::move(fd), [this] { --backlog_; });
}

void SlabStore::Close(Fd fd, Task done) {
  closers_.Post([this, fd = std::make_shared<Fd>(std::move(fd)), done = std::move(done)] {
    *fd = Fd();
    if (done) loop_.Post(done);
  });
}

}  // namespace commpool::daemon
