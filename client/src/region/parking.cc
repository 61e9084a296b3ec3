#include "client/src/region/parking.h"

#include "common/cuda_driver.h"

namespace commpool::client {
namespace {

// The driver faults the pages in as it pins them, so they are charged to this process's cgroup.
class Pinned {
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

}  // namespace

std::shared_ptr<ParkingSpot> ParkingSpot::Lease(const std::shared_ptr<KeptSlabs>& kept,
                                                const std::shared_ptr<const CudaDevice>& gpu,
                                                const Session::ParkOrder& order, Seconds timeout) {
  kept->StartWatching();
  Grant grant = kept->session()->Park(order, timeout);
  return grant.hold ? std::make_shared<ParkingSpot>(kept, gpu, std::move(grant)) : nullptr;
}

ParkingSpot::ParkingSpot(const std::shared_ptr<KeptSlabs>& kept,
                         const std::shared_ptr<const CudaDevice>& gpu, Grant grant)
    : hold_(std::move(grant.hold)), loan_(kept, grant) {
  const auto pin = [&] {
    if (!grant.fd) throw NoFdToSpare();
    return std::make_shared<Pinned>(gpu, grant.fd->get(), grant.size);
  };
  data_ = loan_.Take<Pinned>(pin)->data();
}

}  // namespace commpool::client
