#include "tests/sim/driver/poison.h"

#include <algorithm>
#include <utility>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/kernel.h"
#include "tests/sim/driver/streams.h"

namespace commpool::sim {
namespace {

void UnlessCapturing(CUdevice device, CUstream handle, const std::function<void(Stream&)>& note) {
  EnterCuda("an allocator", [&] {
    const auto capturing = [](const Stream* stream) { return stream->captured.capture != nullptr; };
    if (std::ranges::none_of(AllStreams(), capturing)) note(StreamOf(handle, GpuOf(device)));
  });
}

}  // namespace

void NoteFreed(CUdevice device, CUstream handle, CUdeviceptr address, std::size_t size) {
  UnlessCapturing(device, handle, [&](Stream& stream) { stream.freed.push_back({address, size}); });
}

void NoteAllocated(CUdevice device, CUstream handle, CUdeviceptr address, std::size_t size) {
  EnterCuda("an allocator", [&] { ForgetFreed(address, size); });
  AsLaunch([&] {
    UnlessCapturing(device, handle, [&](Stream& stream) {
      std::vector<Range> ranges = std::exchange(stream.freed, {});
      ranges.push_back({address, size});
      const auto run = [ranges] {
        std::ranges::for_each(ranges, Poison);
        return true;
      };
      Submit(stream, Work{.run = run, .touches = std::move(ranges)});
    });
    return 0;
  });
}

void ForgetFreed(CUdeviceptr address, std::size_t size) {
  for (Stream* stream : AllStreams()) {
    std::erase_if(stream->freed, [&](Range range) { return range.Overlaps({address, size}); });
  }
}

void PoisonIdleStreams(int gpu) {
  for (Stream* stream : AllStreams()) {
    if (stream->gpu != gpu || !stream->queue->pending.empty()) continue;
    std::ranges::for_each(std::exchange(stream->freed, {}), Poison);
  }
}

}  // namespace commpool::sim
