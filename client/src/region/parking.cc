#include "client/src/region/parking.h"

#include "common/cuda_driver.h"

namespace commpool::client {

// The driver faults the pages in as it pins them, so they are charged to this process's cgroup.
class Parking::Pinned {
 public:
  Pinned(std::shared_ptr<const CudaDevice> gpu, int fd, Bytes size)
      : gpu_(std::move(gpu)), mapping_(size, {.fd = fd}) {
    const CudaDevice::Scope scope(*gpu_);
    COMMPOOL_CUDA(cuMemHostRegister, data(), size, CU_MEMHOSTREGISTER_PORTABLE);
  }
  Pinned(const Pinned&) = delete;

  ~Pinned() {
    try {
      const RelaxedCapture relaxed;
      const CudaDevice::Scope scope(*gpu_);
      COMMPOOL_CUDA(cuMemHostUnregister, data());
    } catch (const Failure&) {
      mapping_.range.Quarantine();  // The driver would take new pages there for the pinned ones.
    }
  }

  std::byte* data() const { return mapping_.data(); }

 private:
  const std::shared_ptr<const CudaDevice> gpu_;
  Mapping mapping_;
};

Parking::Spot::Spot(std::shared_ptr<Parking> parking, const Grant& grant)
    : parking_(std::move(parking)), lease_(grant.lease), key_(grant.connection, grant.slab) {}

Parking::Spot::~Spot() {
  const bool unmapped = !pinned_;
  if (pinned_) {
    const MutexLock lock(parking_->mutex_);
    parking_->idle_[key_] = std::move(pinned_);
  }
  parking_->session_->Release({{{lease_, /*unclean=*/false}}});
  if (unmapped) parking_->Unmap(key_);
}

std::byte* Parking::Spot::data() const { return pinned_->data(); }

Parking::Parking(std::shared_ptr<Session> session) : session_(std::move(session)) {}

Parking::~Parking() {
  {
    const MutexLock lock(mutex_);
    ended_ = true;
  }
  ending_.NotifyAll();
  if (watcher_.joinable()) watcher_.join();
  for (const Key& key : FindIdle(UINT64_MAX)) Unmap(key);
}

std::shared_ptr<Parking::Spot> Parking::Lease(const std::shared_ptr<const CudaDevice>& gpu,
                                              const Session::ParkOrder& order, Seconds timeout) {
  {
    const MutexLock lock(mutex_);
    if (!watcher_.joinable()) watcher_ = StartQuietThread("commpool-park", [this] { Watch(); });
  }
  const std::optional<Grant> grant = session_->Park(order, timeout);
  if (!grant) return nullptr;
  auto spot = std::make_shared<Spot>(shared_from_this(), *grant);
  {
    const MutexLock lock(mutex_);
    if (auto idle = idle_.extract(spot->key_)) spot->pinned_ = std::move(idle.mapped());
  }
  if (spot->pinned_) return spot;
  if (!grant->fd) throw NoFdToSpare();
  spot->pinned_ = std::make_unique<Pinned>(gpu, grant->fd->get(), grant->size);
  return spot;
}

// A new daemon knows of no idle slab, so those of an earlier connection go too.
void Parking::Watch() {
  const MutexLock lock(mutex_);
  while (!ended_ && !Exiting()) {
    mutex_.Unlocked([&] {
      const Link::Unwanted unwanted = session_->TakeUnwanted();
      for (const std::uint64_t slab : unwanted.slabs) Unmap({unwanted.connection, slab});
      for (const Key& key : FindIdle(session_->connection())) Unmap(key);
    });
    if (!ended_) ending_.WaitFor(mutex_, RunningTimeout::kSlice);
  }
}

void Parking::Unmap(Key key) {
  if (Exiting()) return;
  decltype(idle_)::node_type idle;
  {
    const MutexLock lock(mutex_);
    idle = idle_.extract(key);
  }
  idle = {};
  session_->SayUnmapped(key.first, key.second);
}

std::vector<Parking::Key> Parking::FindIdle(std::uint64_t before_connection) {
  const MutexLock lock(mutex_);
  std::vector<Key> keys;
  for (auto it = idle_.begin(); it != idle_.end() && it->first.first < before_connection; ++it) {
    keys.push_back(it->first);
  }
  return keys;
}

}  // namespace commpool::client
