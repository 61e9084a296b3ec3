// The memory behind a region's addresses, and its way to the host and back.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "client/src/region/parking.h"

namespace commpool::client {

// A chunk is resident, or parked in the host pool, or neither, in which case it comes back as
// zeros. Its memory goes only once its copy is whole, and its copy only once its memory is. So
// whichever call throws, each kept byte is in one of the two, and the call can be made again.
//
// The process makes each chunk's memory itself, under one claim whose size follows theirs. A switch
// then passes no GPU memory through the daemon, and leaves none idle. Not thread-safe.
class Chunks {
 public:
  struct Source {
    std::shared_ptr<Session> session;
    std::shared_ptr<const CudaDevice> gpu;  // Null on the host.
    std::string pool;
    GroupLabel label;
    Bytes chunk_bytes;
    Bytes address_bytes;
    bool frozen;  // A chunk keeps its copy while it is resident.
  };

  explicit Chunks(Source source);

  const Source& source() const { return source_; }
  std::byte* data() const { return range_.data(); }
  const Claim& claim() const { return claim_; }

  // How much more room these addresses need.
  Bytes Lacking(Bytes offset, Bytes size) const {
    return Missing(offset, size).size() * source_.chunk_bytes;
  }
  // Puts memory behind them, and waits for no room: `timeout` is for the daemon. The room comes
  // from `room`, then from the pool, and if that has none from `spare`.
  void Use(Bytes offset, Bytes size, const Hold& room, const Hold* spare, Seconds timeout);
  // Undoes one Use(). The chunks that nothing uses stay until DropUnused().
  void Unuse(Bytes offset, Bytes size) noexcept;
  bool HasUnused() const { return unused_ > 0; }
  // REQUIRES: Synchronize() has been called since they were used.
  void DropUnused() noexcept;
  // Waits for all this process's work on the GPU: nothing says which streams have used a region.
  void Synchronize() const;

  struct Totals {
    Bytes all = 0;
    Bytes resident = 0;
    Bytes parked = 0;
    Bytes only_resident = 0;  // With no copy.
    Bytes only_parked = 0;
  };
  Totals Count() const;

  // The steps of a suspend, in order. The last two REQUIRE a Synchronize() since the memory's use.

  // Tells the daemon whether the room may be promised to the next in line.
  void SetLeaving(bool leaving) noexcept { claim_.Shrink(claim_.size(), leaving); }
  // Gives up the chunks that have a copy, or unless `keep` all chunks and all copies.
  void Vacate(bool keep) noexcept;
  // Copies the rest out, and gives up each as soon as it can. Returns the bytes copied.
  Bytes Park(const std::function<std::shared_ptr<ParkingSpot>()>& next_spot);

  // Those of a resume. Room comes from `promise`, a chunk at a time.

  // Returns the bytes copied.
  Bytes Unpark(const Hold& promise, const Deadline& deadline);
  void FillWithZeros(const Hold& promise, const Deadline& deadline);

  void DropCopies() noexcept;
  // See commpool_region_cover.
  void Cover(bool covered);

 private:
  struct Chunk {
    int users = 0;
    std::shared_ptr<Backing> memory;
    std::shared_ptr<ParkingSpot> copy;
    std::unique_ptr<Backing> cover;
  };

  // Sets up this thread for the driver, and at its end fits the claim to the chunks.
  class Work;

  std::vector<Bytes> Missing(Bytes offset, Bytes size) const;
  Bytes MoveIn(bool parked, const Hold& promise, const Deadline& deadline);
  std::shared_ptr<Backing> Make(Bytes offset, const Deadline& deadline);
  CUdeviceptr AddressOf(Bytes offset) const {
    return reinterpret_cast<CUdeviceptr>(data() + offset);
  }

  const Source source_;
  Claim claim_;
  AddressRange range_;
  std::map<Bytes, Chunk> chunks_;  // By offset.
  std::size_t unused_ = 0;
};

// How long a resume waits for its next room. A switch that has begun in time goes on for as long as
// room keeps coming.
inline Seconds StallLimit(const Deadline& deadline) {
  return std::max(deadline.left(), Seconds(1));
}

}  // namespace commpool::client
