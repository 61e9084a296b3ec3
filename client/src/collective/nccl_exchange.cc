#include <algorithm>

#include "client/src/collective/exchange.h"
#include "client/src/collective/nccl.h"
#include "client/src/memory/cuda_device.h"
#include "common/cuda_driver.h"

namespace commpool::client {
namespace {

class NcclExchange {
 public:
  NcclExchange(const CudaDevice& device, void* communicator, int rank)
      : device_(device), communicator_(communicator), rank_(rank) {}
  NcclExchange(const NcclExchange&) = delete;

  ~NcclExchange() {
    try {
      const CudaDevice::Scope scope(device_);
      // Freeing waits for the device, which an all-gather that lacks a rank never lets finish.
      if (stuck_ && Cuda().cuStreamQuery(stream_) == CUDA_ERROR_NOT_READY) return;
      if (staging_ != 0) Cuda().cuMemFree(staging_);
      if (stream_ != nullptr) Cuda().cuStreamDestroy(stream_);
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): they went with the context.
    }
  }

  // REQUIRES: `all` has the same size in every call.
  void Run(std::span<const std::byte> mine, std::span<std::byte> all, std::span<std::uint8_t> came,
           Seconds limit) {
    if (stuck_) throw Failure(Code::kTimeout, "an earlier exchange over NCCL never finished");
    const CudaDevice::Scope scope(device_);
    if (stream_ == nullptr) COMMPOOL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    if (staging_ == 0) COMMPOOL_CUDA(cuMemAlloc, &staging_, all.size());
    const CUdeviceptr slot = staging_ + rank_ * mine.size();
    COMMPOOL_CUDA(cuMemcpyHtoDAsync, slot, mine.data(), mine.size(), stream_);
    stuck_ = true;
    communicator_.AllGather(reinterpret_cast<void*>(slot), reinterpret_cast<void*>(staging_),
                            mine.size(), stream_, limit);
    // A copy to pageable memory blocks, so it is queued only once the all-gather is done.
    if (!PollUntil(limit, [&] {
          communicator_.AwaitReady(limit);
          return Cuda().cuStreamQuery(stream_) != CUDA_ERROR_NOT_READY;
        })) {
      throw Failure(Code::kTimeout, "not every rank came within ", limit.count(),
                    " s. An exchange over NCCL cannot tell which is missing.");
    }
    stuck_ = false;
    COMMPOOL_CUDA(cuMemcpyDtoHAsync, all.data(), staging_, all.size(), stream_);
    COMMPOOL_CUDA(cuStreamSynchronize, stream_);
    std::ranges::fill(came, 1);
  }

 private:
  const CudaDevice& device_;
  const Communicator communicator_;
  const int rank_;
  CUstream stream_ = nullptr;
  CUdeviceptr staging_ = 0;
  bool stuck_ = false;
};

}  // namespace

Exchange ExchangeOverNccl(const CudaDevice& device, void* communicator, int rank, int size) {
  const Communicator wrapped(communicator);
  if (wrapped.Rank() != rank || wrapped.Size() != size) {
    throw Failure(Code::kInvalidArgument, "the exchange communicator is rank ", wrapped.Rank(),
                  " of ", wrapped.Size(), ", but the group is rank ", rank, " of ", size);
  }
  return [exchange = std::make_shared<NcclExchange>(device, communicator, rank)](
             std::uint64_t /*round*/, auto mine, auto all, auto came, Seconds limit) {
    exchange->Run(mine, all, came, limit);
  };
}

}  // namespace commpool::client
