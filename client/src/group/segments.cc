#include "client/src/group/segments.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "common/mutex.h"

namespace commpool::client {

struct SegmentFunctions {
  struct Segment {
    std::shared_ptr<Segments> owner;
    Slab* slab;
  };

  // Never destroyed: torch frees segments from its own static destructors.
  static SegmentFunctions& Get() {
    static auto* const functions = new SegmentFunctions;
    return *functions;
  }

  // The callers can pass no error on, so the cause goes to the terminal.
  static void Report(const char* what, const std::exception& error) {
    std::fprintf(stderr, "commpool: cannot %s a segment: %s\n", what, error.what());
  }

  static void* AllocateFrom(std::size_t slot, std::size_t size, int device, void* stream) noexcept {
    SegmentFunctions& all = Get();
    try {
      const MutexLock lock(all.mutex);
      const std::shared_ptr<Segments> owner = all.slots[slot];
      if (!owner) throw Failure(Code::kFailedPrecondition, "its group is closed");
      Slab& slab = *all.mutex.Unlocked([&] { return &owner->Allocate(size, device, stream); });
      all.live[slab.data()] = {owner, &slab};
      return slab.data();
    } catch (const std::exception& error) {
      Report("allocate", error);
      return nullptr;
    }
  }

  static void Free(void* data, std::size_t /*size*/, int /*device*/, void* stream) noexcept {
    if (data == nullptr || Exiting()) return;
    SegmentFunctions& all = Get();
    decltype(all.live)::node_type entry;
    {
      const MutexLock lock(all.mutex);
      entry = all.live.extract(data);
    }
    try {
      if (!entry) throw Failure(Code::kInvalidArgument, data, " is not one");
      entry.mapped().owner->Free(*entry.mapped().slab, stream);
    } catch (const std::exception& error) {
      Report("free", error);
      const MutexLock lock(all.mutex);
      all.live.insert(std::move(entry));  // Work may still be running on it.
    }
  }

  template <std::size_t... kSlots>
  static auto AllocateFunctions(std::index_sequence<kSlots...> /*slots*/) {
    return std::array{+[](std::size_t size, int device, void* stream) {
      return AllocateFrom(kSlots, size, device, stream);
    }...};
  }

  Mutex mutex;
  std::array<std::shared_ptr<Segments>, Segments::kMaxOpen> slots COMMPOOL_GUARDED_BY(mutex);
  std::size_t last_slot COMMPOOL_GUARDED_BY(mutex) = 0;
  std::map<void*, Segment> live COMMPOOL_GUARDED_BY(mutex);
};

Segments::Segments(const Slabs::Source& source, Mode mode)
    : mode_(mode == Mode::kNone ? Mode::kLocal : mode),
      gpu_(source.gpu->ordinal()),
      streams_(gpu_),
      slabs_({source.session, source.pool, source.group, &gpu_, &streams_, source.stream_limit,
              // Its caller holds its cache's lock, and tries again by itself.
              /*retries_when_full=*/false}) {}

commpool_allocator Segments::Open() {
  SegmentFunctions& all = SegmentFunctions::Get();
  const MutexLock lock(all.mutex);
  std::size_t slot = std::ranges::find(all.slots, shared_from_this()) - all.slots.begin();
  // In turn, so that the function of a closed group goes on failing for as long as it can.
  for (std::size_t tried = 0; slot == kMaxOpen; ++tried) {
    if (tried == kMaxOpen) {
      throw Failure(Code::kUnsupported, "a process can have at most ", kMaxOpen,
                    " open groups with an allocator: close one");
    }
    all.last_slot = (all.last_slot + 1) % kMaxOpen;
    if (!all.slots[all.last_slot]) slot = all.last_slot;
  }
  all.slots[slot] = shared_from_this();
  return {SegmentFunctions::AllocateFunctions(std::make_index_sequence<kMaxOpen>())[slot],
          SegmentFunctions::Free};
}

void Segments::Close() {
  SegmentFunctions& all = SegmentFunctions::Get();
  const MutexLock lock(all.mutex);
  std::ranges::replace(all.slots, shared_from_this(), nullptr);
}

Slab& Segments::Allocate(Bytes size, int device, void* stream) {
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
  return slab;
}

void Segments::Free(Slab& slab, void* stream) {
  if (!fork_guard_.IsHere()) return;
  const MutexLock lock(mutex_);
  const RelaxedCapture relaxed;
  // The caller counts on a free to wait for the segment's stream, as cudaFree does.
  streams_.End({slab.data(), slab.size()}, stream);
  slabs_.Finish(slab);
  // Whether it was deregistered is not known here.
  slab.Quarantine();
  slabs_.Return(slab.id());
  slabs_.Sweep();
  bytes_ = slabs_.reserved_bytes();
}

}  // namespace commpool::client
