#include "client/src/memory/pin.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/src/base/warning.h"
#include "common/cuda_driver.h"

namespace commpool::client {

Pin::Pin(std::shared_ptr<const CudaDevice> gpu, Mapping& mapping, Bytes size, Access access)
    : gpu_(std::move(gpu)), mapping_(mapping) {
  constexpr int kNodes = 64;
  if (const int node = gpu_->gpu().numa_node; node >= 0 && node < kNodes) {
    const std::uint64_t nodes = std::uint64_t{1} << node;
    // A container may forbid it, and the pages then lie wherever this thread runs.
    ::syscall(SYS_mbind, mapping.data(), size, MPOL_PREFERRED, &nodes, kNodes + 1, 0);
  }
  const RelaxedCapture relaxed;
  const CudaDevice::Scope scope(*gpu_);
  const unsigned flags =
      CU_MEMHOSTREGISTER_PORTABLE | (access == Access::kRead ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
  pinned_ = Cuda().cuMemHostRegister(mapping.data(), size, flags) == CUDA_SUCCESS;
  if (pinned_) return;
  WarnOnce(
      "the driver will not pin host memory, so copies between the GPU and the host are several "
      "times slower. See whether the host is short of memory, or limits what may be locked");
}

Pin::~Pin() {
  if (!pinned_) return;
  try {
    const RelaxedCapture relaxed;
    const CudaDevice::Scope scope(*gpu_);
    COMMPOOL_CUDA(cuMemHostUnregister, mapping_.data());
  } catch (const Failure&) {
    mapping_.range.Quarantine();  // The driver would take new pages there for the pinned ones.
  }
}

}  // namespace commpool::client
