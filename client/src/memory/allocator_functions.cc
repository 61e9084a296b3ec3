#include "client/src/memory/allocator_functions.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <utility>

#include "client/src/base/interrupt.h"
#include "client/src/base/process.h"
#include "common/failure.h"
#include "common/mutex.h"

namespace commpool::client {
namespace {

struct SegmentFunctions {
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
    const NoInterruptHandler under_the_callers_lock;
    SegmentFunctions& all = Get();
    try {
      const MutexLock lock(all.mutex);
      const std::shared_ptr<SegmentSource> owner = all.slots[slot];
      if (!owner) throw Failure(Code::kFailedPrecondition, "its group or region is closed");
      void* segment = all.mutex.Unlocked([&] { return owner->Allocate(size, device, stream); });
      all.live[segment] = owner;
      return segment;
    } catch (const std::exception& error) {
      Report("allocate", error);
      return nullptr;
    }
  }

  static void Free(void* data, std::size_t /*size*/, int /*device*/, void* stream) noexcept {
    if (data == nullptr || Exiting()) return;
    const NoInterruptHandler under_the_callers_lock;
    SegmentFunctions& all = Get();
    decltype(all.live)::node_type entry;
    {
      const MutexLock lock(all.mutex);
      entry = all.live.extract(data);
    }
    try {
      if (!entry) throw Failure(Code::kInvalidArgument, data, " is not one");
      entry.mapped()->Free(data, stream);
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
  std::array<std::shared_ptr<SegmentSource>, SegmentSource::kMaxOpen> slots
      COMMPOOL_GUARDED_BY(mutex);
  std::size_t last_slot COMMPOOL_GUARDED_BY(mutex) = 0;
  std::map<void*, std::shared_ptr<SegmentSource>> live COMMPOOL_GUARDED_BY(mutex);
};

}  // namespace

commpool_allocator SegmentSource::Open() {
  SegmentFunctions& all = SegmentFunctions::Get();
  const MutexLock lock(all.mutex);
  std::size_t slot = std::ranges::find(all.slots, shared_from_this()) - all.slots.begin();
  // In turn, so that the function of a closed group goes on failing for as long as it can.
  for (std::size_t tried = 0; slot == kMaxOpen; ++tried) {
    if (tried == kMaxOpen) {
      throw Failure(Code::kUnsupported, "a process can have at most ", kMaxOpen,
                    " open groups and regions with an allocator: close one");
    }
    all.last_slot = (all.last_slot + 1) % kMaxOpen;
    if (!all.slots[all.last_slot]) slot = all.last_slot;
  }
  all.slots[slot] = shared_from_this();
  return {SegmentFunctions::AllocateFunctions(std::make_index_sequence<kMaxOpen>())[slot],
          SegmentFunctions::Free};
}

void SegmentSource::Close() {
  SegmentFunctions& all = SegmentFunctions::Get();
  const MutexLock lock(all.mutex);
  std::ranges::replace(all.slots, weak_from_this().lock(), nullptr);
}

}  // namespace commpool::client
