// The memory behind a region's addresses, and its way to the host and back.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "client/src/region/parking.h"

namespace commpool::client {

// Room that several regions draw on. Hold `mutex` to change it.
struct SpareRoom {
  explicit SpareRoom(Claim room) : claim(std::move(room)) {}

  Mutex mutex;
  Claim claim;
};

// A chunk is resident, or parked in the host pool, or neither if it has no byte to keep. Only the
// bytes that are in use are copied. Its memory goes only once its copy is whole, and its copy only
// once its memory is. So whichever call throws, each kept byte is in one of the two, and the call
// can be made again.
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

  // The claim of a turn, beside its regions.
  struct Spare {
    std::shared_ptr<SpareRoom> room;  // May be null.
    bool first = false;               // Chunks come out of it before the pool, and go back into it.
  };

  struct Span {
    Bytes offset;
    Bytes size;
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
  // from `room`, and then from the pool and the spare room.
  void Use(Bytes offset, Bytes size, const Hold& room, const Spare& spare, Seconds timeout);
  // Undoes one Use(). The chunks that nothing uses stay until DropUnused().
  void Unuse(Bytes offset, Bytes size) noexcept;
  Bytes unused() const { return unused_ * source_.chunk_bytes; }
  // REQUIRES: Synchronize() has been called since they were used.
  void DropUnused(const Spare& spare) noexcept;
  // Waits for all this process's work on the GPU: nothing says which streams have used a region.
  void Synchronize() const;

  struct Totals {
    Bytes all = 0;
    Bytes resident = 0;
    Bytes parked = 0;
    Bytes only_parked = 0;  // And not resident.
  };
  const Totals& Count() const { return totals_; }

  // See commpool_region_skip.
  void Skip(std::vector<Span> idle);
  // See commpool_region_changed.
  void NoteChanged(Bytes offset, Bytes size) noexcept;
  // The offset of the first resident chunk from `offset` on, or the end of the addresses.
  Bytes NextResident(Bytes offset) const;

  // The steps of a suspend. Those that take chunks REQUIRE a Synchronize() since the memory's use.

  struct Resident {
    Bytes offset;
    Bytes to_copy;  // To keep its bytes.
  };
  std::vector<Resident> Residents() const;
  // Tells the daemon what may be promised to the next in line, and whether it can ask for more.
  void SetState(ClaimState state) noexcept;
  // Gives up the memory of these chunks.
  void Vacate(std::span<const Bytes> offsets) noexcept;
  void VacateAll() noexcept;
  bool lazy() const { return state_.lazy; }
  // Copies these out, and gives up each as soon as it can. Returns the bytes copied.
  Bytes Park(std::span<const Bytes> offsets,
             const std::function<std::shared_ptr<ParkingSpot>()>& next_spot);

  // Those of a resume. Room comes from `promise`, a chunk at a time.

  // The daemon has granted the promise, and asks for nothing more.
  void NoteKept();
  // Returns the bytes copied.
  Bytes Unpark(const Hold& promise, const Deadline& deadline);
  // Makes the other chunks resident. With `zeros`, all chunks are then full of those.
  void Fill(bool zeros, const Hold& promise, const Deadline& deadline);

  void DropCopies() noexcept;
  // See commpool_region_cover.
  void Cover(bool covered);

 private:
  struct Chunk {
    int users = 0;
    std::shared_ptr<Backing> memory;
    std::shared_ptr<ParkingSpot> copy;
    std::vector<Span> copied;  // The parts that `copy` has.
    std::unique_ptr<Backing> cover;
  };

  // Sets up this thread for the driver, and at its end fits the claim to the chunks.
  class Work;

  std::vector<Bytes> Missing(Bytes offset, Bytes size) const;
  std::vector<Span> InUse(Bytes chunk) const;
  void Grow(Bytes more, const Hold& room, const Spare& spare, Seconds timeout);
  // Every change of these two goes through here, for the totals.
  void Set(Chunk& chunk, std::shared_ptr<Backing> memory, std::shared_ptr<ParkingSpot> copy);
  void GiveUp(Chunk& chunk, std::shared_ptr<ParkingSpot> copy) noexcept;
  std::shared_ptr<Backing> Draw(Bytes offset, const Hold& promise, const Deadline& deadline);
  std::shared_ptr<Backing> Make(Bytes offset, const Deadline& deadline);
  CUdeviceptr AddressOf(Bytes offset) const {
    return reinterpret_cast<CUdeviceptr>(data() + offset);
  }

  const Source source_;
  Claim claim_;
  AddressRange range_;
  std::map<Bytes, Chunk> chunks_;  // By offset.
  std::size_t unused_ = 0;
  Totals totals_;
  ClaimState state_;
  std::map<Bytes, Bytes> used_;  // Sizes, by offset.
  std::vector<Span> idle_;       // Parts of those that need not be kept, in order.
};

// How long a resume waits for its next room. A switch that has begun in time goes on for as long as
// room keeps coming.
inline Seconds StallLimit(const Deadline& deadline) {
  return std::max(deadline.left(), Seconds(1));
}

}  // namespace commpool::client
