#include "client/src/group/segments.h"

namespace commpool::client {

Segments::Segments(const Slabs::Source& source, Mode mode)
    : mode_(mode == Mode::kNone ? Mode::kLocal : mode),
      gpu_(source.gpu->ordinal()),
      streams_(gpu_),
      slabs_({source.session, source.pool, source.group, &gpu_, &streams_, source.stream_limit,
              // Its caller holds its cache's lock, and tries again by itself.
              /*retries_when_full=*/false}) {}

void* Segments::Allocate(Bytes size, int device, void* stream) {
  fork_guard_.Check();
  CheckSize(size);
  if (device != gpu_.ordinal()) {
    throw Failure(Code::kInvalidArgument, "it is wanted on cuda:", device,
                  ", but this allocator's group is on cuda:", gpu_.ordinal());
  }
  if (streams_.CaptureOf(stream) != StreamOrder::kNoCapture) {
    throw Failure(Code::kUnsupported,
                  "the stream is capturing a CUDA graph: run the work once before capturing it");
  }
  const MutexLock lock(mutex_);
  const RelaxedCapture relaxed;
  Slab& slab = slabs_.Lease(RoundUp(size, slabs_.pool().granularity), /*for_nccl=*/true, {});
  try {
    // The caller registers it without a word, so the daemon must treat it as registered from now.
    slabs_.AnnounceRegistration(slab, mode_, {{"MemPool"}});
  } catch (...) {
    slabs_.Return(slab.id());
    slabs_.Sweep();
    throw;
  }
  bytes_ = slabs_.reserved_bytes();
  live_[slab.data()] = &slab;
  return slab.data();
}

void Segments::Free(void* segment, void* stream) {
  if (!fork_guard_.IsHere()) return;
  const MutexLock lock(mutex_);
  const RelaxedCapture relaxed;
  Slab& slab = *live_.at(segment);
  // The caller counts on a free to wait for the segment's stream, as cudaFree does.
  streams_.End({slab.data(), slab.size()}, stream);
  slabs_.Finish(slab);
  // Whether it was deregistered is not known here.
  slab.Quarantine();
  live_.erase(segment);
  slabs_.Return(slab.id());
  slabs_.Sweep();
  bytes_ = slabs_.reserved_bytes();
}

}  // namespace commpool::client
