// The fds of the slabs that exist.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "daemon/event_loop.h"
#include "daemon/ledger/lease.h"
#include "daemon/slabs/device.h"
#include "daemon/slabs/workers.h"

namespace commpool::daemon {

// Creates and closes on other threads: a driver can block, and the last close of a filled 512 MiB
// memfd takes 85 ms. Call it on the loop; `done` runs there too, always after the call returns.
class SlabStore {
 public:
  explicit SlabStore(EventLoop& loop) : loop_(loop) {}

  // `done` gets the failure, if there was one. `device` must outlive the store.
  void Create(SlabId slab, const Device& device, Bytes size,
              std::function<void(const std::optional<Failure>&)> done);

  // Takes a slab that a client created.
  void Adopt(SlabId slab, Fd fd) { fds_.emplace(slab, std::move(fd)); }

  // The slab's fd, which stays the store's, or -1 if it has none.
  int Find(SlabId slab) const;

  // Closes the slab's fd, if it has one.
  void Free(SlabId slab, Task done);

  // Closes an fd that came from a client. It could be the last reference to anything.
  void Discard(Fd fd);

 private:
  void Close(Fd fd, Task done);

  EventLoop& loop_;
  std::unordered_map<SlabId, Fd> fds_;
  // Apart, so that no grant queues behind slow frees.
  Workers creators_{4};
  Workers closers_{2};
};

}  // namespace commpool::daemon
