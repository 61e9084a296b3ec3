// Makes reuse of GPU memory safe across streams.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <vector>

#include "client/src/base/timeouts.h"
#include "client/src/memory/cuda_device.h"

namespace commpool::client {

// Remembers which streams last used each address, and makes the next user wait for them. It only
// ever adds waits, so it has no say in where a buffer goes. Not thread-safe.
//
// Each stream has a clock that ticks at every release on it. A stream whose memory only it reuses
// records no events. Once another stream has had to wait for it, it records one at each release, so
// that later waits cover that buffer's work and none that was queued after.
//
// Events do not cross the edge of a graph's capture, so each capture has an order of its own.
class StreamOrder {
 public:
  using Memory = std::span<std::byte>;

  using CaptureId = std::uint64_t;
  static constexpr CaptureId kNoCapture = 0;

  explicit StreamOrder(const CudaDevice& device, CaptureId capture = kNoCapture)
      : device_(device), capture_(capture) {}
  StreamOrder(const StreamOrder&) = delete;
  ~StreamOrder();

  // The capture that `stream` is in. Thread-safe. Throws for the per-thread stream.
  CaptureId CaptureOf(void* stream) const;
  // Whether any stream that was ever given is in one.
  bool AnyCapturing() const;

  // Makes `stream` wait for the earlier users of `memory`.
  void Begin(Memory memory, void* stream);

  // The same for a stream that is capturing. A graph cannot wait for an event from outside it, so
  // the host waits instead. REQUIRES: a RelaxedCapture.
  void BeginInGraph(Memory memory, void* stream, Seconds limit);

  // Notes that the work now on `stream` may use `memory`. Throws kUnsupported unless the stream
  // is in this order's capture, or like it in none.
  void End(Memory memory, void* stream);

  // Fills `memory` with 0xff on `stream`, after its users.
  void Poison(Memory memory, void* stream);

  // Blocks until the noted work on `memory` is done, then forgets it. Throws kTimeout.
  // REQUIRES: a RelaxedCapture.
  void Finish(Memory memory, Seconds limit);

 private:
  using Tick = std::uint64_t;

  struct Use {
    std::byte* begin;
    std::byte* end;
    Tick tick;
  };

  // An event that follows all of a stream's releases up to `tick`.
  struct Stamp {
    CUevent event = nullptr;
    Tick tick = 0;
  };

  struct Lane {
    CUstream stream;
    Tick clock = 0;
    bool awaited = false;
    std::vector<Use> uses;  // Disjoint, by address.
    // A ring. Overwriting a stamp only makes a wait for it cover more work than it had to.
    std::array<Stamp, 32> stamps;
    std::size_t next_stamp = 0;
    std::vector<Tick> follows;  // For each lane, the tick that this one has already waited for.
  };

  Lane& LaneOf(void* stream);
  void Await(Lane& lane, Memory memory, Seconds limit) const;
  static Tick LastUse(const Lane& lane, Memory memory);
  static void SetLastUse(Lane& lane, Memory memory, Tick tick);
  const Stamp& StampFor(Lane& lane, Tick tick) const;
  void CheckOrderable(void* stream) const;

  const CudaDevice& device_;
  const CaptureId capture_;
  std::deque<Lane> lanes_;
};

}  // namespace commpool::client
