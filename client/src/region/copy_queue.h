// Keeps a GPU's copy engine busy while the host talks to the daemon.
#pragma once

#include <array>
#include <deque>
#include <functional>

#include "common/cuda_driver.h"

namespace commpool::client {

// A stream of its own, with at most one piece of work queued behind the one that is running. More
// would gain nothing, and each holds a chunk on both sides. REQUIRES: the GPU's context is current.
class CopyQueue {
 public:
  CopyQueue() = default;
  CopyQueue(const CopyQueue&) = delete;

  // Waits for the work in flight. What is to follow it does not run, but is destroyed only then.
  ~CopyQueue() {
    if (stream_ == nullptr) return;
    if (!following_.empty()) driver_->cuStreamSynchronize(stream_);
    for (CUevent event : events_) {
      if (event != nullptr) driver_->cuEventDestroy(event);
    }
    if (stream_ != CU_STREAM_LEGACY) driver_->cuStreamDestroy(stream_);
  }

  // Has `start` queue work on the stream. `done` runs in a later call, once that work has ended.
  void Add(const std::function<void(CUstream)>& start, std::function<void()> done) {
    if (stream_ == nullptr) {
      driver_ = &Cuda();
      // A full card has no room for another stream, and that is just when memory must leave it.
      if (driver_->cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS)
        stream_ = CU_STREAM_LEGACY;
    }
    CUevent& event = events_.at(added_++ % events_.size());
    if (event == nullptr) COMMPOOL_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    following_.emplace_back(event, std::move(done));
    start(stream_);
    COMMPOOL_CUDA(cuEventRecord, event, stream_);
    if (following_.size() == events_.size()) FinishOldest();
  }

  void Finish() {
    while (!following_.empty()) FinishOldest();
  }

 private:
  void FinishOldest() {
    COMMPOOL_CUDA(cuEventSynchronize, following_.front().first);
    following_.front().second();
    following_.pop_front();
  }

  const CudaDriver* driver_ = nullptr;
  CUstream stream_ = nullptr;
  std::array<CUevent, 2> events_{};
  std::size_t added_ = 0;
  std::deque<std::pair<CUevent, std::function<void()>>> following_;
};

}  // namespace commpool::client
