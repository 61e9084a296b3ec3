// The fds of the slabs that exist.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "daemon/base/event_loop.h"
#include "daemon/ledger/lease.h"
#include "daemon/slabs/device.h"
#include "daemon/slabs/workers.h"

namespace commpool::daemon {

// Creates and closes on other threads: a driver can block, and the last close of a filled 512 MiB
// memfd takes 85 ms. Call it on the loop; `done` runs there too, always after the call returns.
// Every `device` must outlive the store.
class SlabStore {
 public:
  explicit SlabStore(EventLoop& loop) : loop_(loop) {}

  // `done` gets the failure, if there was one.
  void Create(SlabId slab, const Device& device, Bytes size,
              std::function<void(const std::optional<Failure>&)> done);

  // Notes a slab of an earlier daemon, whose fd may yet come.
  void Expect(SlabId slab, std::uint64_t inode) { slabs_[slab].inode = inode; }
  // Sees whether `fd` from a client can be the slab. `done` gets an fd to adopt, or why not.
  void Check(SlabId slab, const Device& device, Bytes size, Fd fd,
             std::function<void(Fd&, const std::optional<Failure>&)> done);
  void Adopt(SlabId slab, Fd fd) { slabs_[slab].fd = std::move(fd); }

  // A hand-off's door stays with its slab for as long as that is published.
  void AdoptDoor(SlabId slab, Fd door);
  void CloseDoor(SlabId slab) { AdoptDoor(slab, Fd()); }

  // The fds stay the store's. Each is -1, and the inode 0, if there is none.
  int Find(SlabId slab) const { return EntryOf(slab).fd.get(); }
  int FindDoor(SlabId slab) const { return EntryOf(slab).door.get(); }
  std::uint64_t Inode(SlabId slab) const { return EntryOf(slab).inode; }

  // Closes the slab's fd, if it has one.
  void Free(SlabId slab, Task done);

  // Closes an fd that came from a client. It could be the last reference to anything.
  void Discard(Fd fd);
  // How many of those are still open.
  int backlog() const { return backlog_; }
  // Calls `done` once those have all been taken up.
  void AfterBacklog(Task done) { Close(Fd(), std::move(done)); }

  // Call it at every tick.
  void Relieve();

 private:
  struct Entry {
    Fd fd;
    Fd door;
    std::uint64_t inode = 0;
  };

  const Entry& EntryOf(SlabId slab) const;
  void Close(Fd fd, Task done);

  EventLoop& loop_;
  std::unordered_map<SlabId, Entry> slabs_;
  int backlog_ = 0;
  // Apart, so that no grant queues behind slow frees.
  Workers creators_{4};
  Workers closers_{2};
};

}  // namespace commpool::daemon
