// The host slabs in which a session's regions keep their chunks while they are suspended.
#pragma once

#include <map>
#include <memory>
#include <thread>

#include "client/src/memory/backing.h"
#include "client/src/session/session.h"
#include "common/mutex.h"

namespace commpool::client {

// Faulting in and pinning host pages is many times slower than the link to the GPU. So a slab stays
// mapped and pinned here after its lease has ended, also while another process has the lease, and a
// repeated switch only passes leases back and forth. A thread unmaps the slabs that the daemon
// wants gone, whatever the application is doing. Thread-safe.
class Parking : public std::enable_shared_from_this<Parking> {
  class Pinned;
  using Key = std::pair<std::uint64_t, std::uint64_t>;  // The connection, and the slab's id on it.

 public:
  // The lease on one slab. REQUIRES: no copy is in flight when it is destroyed.
  class Spot {
   public:
    Spot(std::shared_ptr<Parking> parking, const Grant& grant);
    Spot(const Spot&) = delete;
    ~Spot();

    std::byte* data() const;

   private:
    friend class Parking;

    const std::shared_ptr<Parking> parking_;
    const LeaseId lease_;
    const Key key_;
    std::unique_ptr<Pinned> pinned_;
  };

  explicit Parking(std::shared_ptr<Session> session);
  ~Parking();

  // Null only if the order is for an idle slab, and there is none.
  std::shared_ptr<Spot> Lease(const std::shared_ptr<const CudaDevice>& gpu,
                              const Session::ParkOrder& order, Seconds timeout);

 private:
  void Watch();
  void Unmap(Key key);
  std::vector<Key> FindIdle(std::uint64_t before_connection);

  const std::shared_ptr<Session> session_;
  Mutex mutex_;
  CondVar ending_;
  bool ended_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::map<Key, std::unique_ptr<Pinned>> idle_ COMMPOOL_GUARDED_BY(mutex_);
  std::thread watcher_;  // From the first lease on.
};

}  // namespace commpool::client
