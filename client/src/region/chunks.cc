#include "client/src/region/chunks.h"

#include <ranges>

#include "client/src/region/copy_queue.h"

namespace commpool::client {

class Chunks::Work {
 public:
  explicit Work(Chunks& chunks) : chunks_(chunks) {
    if (!chunks.source_.gpu) return;
    relaxed_.emplace();
    scope_.emplace(*chunks.source_.gpu);
  }
  Work(const Work&) = delete;

  ~Work() {
    const Bytes resident = chunks_.Count().resident;
    if (resident < chunks_.claim_.size()) chunks_.claim_.Shrink(resident);
  }

 private:
  Chunks& chunks_;
  std::optional<RelaxedCapture> relaxed_;
  std::optional<CudaDevice::Scope> scope_;
};

Chunks::Chunks(Source source)
    : source_(std::move(source)),
      claim_(source_.session, source_.pool, source_.label, ClaimUse::kRegion),
      range_(source_.gpu.get(), source_.address_bytes) {}

std::vector<Bytes> Chunks::Missing(Bytes offset, Bytes size) const {
  const Bytes step = source_.chunk_bytes;
  std::vector<Bytes> missing;
  for (Bytes at = offset / step * step; at < offset + size; at += step) {
    if (!chunks_.contains(at)) missing.push_back(at);
  }
  return missing;
}

void Chunks::Use(Bytes offset, Bytes size, const Hold& room, const Hold* spare, Seconds timeout) {
  const Bytes step = source_.chunk_bytes;
  if (const std::vector<Bytes> missing = Missing(offset, size); !missing.empty()) {
    const Work work(*this);
    const Bytes more = missing.size() * step;
    const Bytes total = claim_.size() + more;
    try {
      claim_.Grow(total, {.source = &room, .at_once = true}, timeout);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory || spare == nullptr || spare->size() < more) throw;
      claim_.Grow(total, {.source = spare, .at_once = true}, timeout);
    }
    std::vector<std::shared_ptr<Backing>> made;
    made.reserve(missing.size());
    for (const Bytes at : missing) made.push_back(Make(at, Deadline({})));
    for (std::size_t i = 0; i < missing.size(); ++i)
      chunks_[missing[i]].memory = std::move(made[i]);
    unused_ += missing.size();
  }
  for (Bytes at = offset / step * step; at < offset + size; at += step) {
    Chunk& chunk = chunks_.at(at);
    if (chunk.users++ == 0) --unused_;
    chunk.copy.reset();
  }
}

void Chunks::Unuse(Bytes offset, Bytes size) noexcept {
  const auto end = chunks_.lower_bound(offset + size);
  for (auto chunk = std::prev(chunks_.upper_bound(offset)); chunk != end; ++chunk) {
    if (--chunk->second.users == 0) ++unused_;
  }
}

void Chunks::DropUnused() noexcept {
  if (std::exchange(unused_, 0) == 0) return;
  std::optional<RelaxedCapture> relaxed;
  if (source_.gpu) relaxed.emplace();
  std::erase_if(chunks_, [](const auto& entry) { return entry.second.users == 0; });
  claim_.Shrink(Count().resident);
}

void Chunks::Synchronize() const {
  if (!source_.gpu || claim_.size() == 0) return;
  const CudaDevice::Scope scope(*source_.gpu);
  CheckCuda(Cuda().cuCtxSynchronize(), "cuCtxSynchronize");
}

Chunks::Totals Chunks::Count() const {
  Totals totals;
  for (const Chunk& chunk : chunks_ | std::views::values) {
    totals.all += source_.chunk_bytes;
    if (chunk.memory) totals.resident += source_.chunk_bytes;
    if (chunk.copy) totals.parked += source_.chunk_bytes;
    if (chunk.memory && !chunk.copy) totals.only_resident += source_.chunk_bytes;
    if (chunk.copy && !chunk.memory) totals.only_parked += source_.chunk_bytes;
  }
  return totals;
}

void Chunks::Vacate(bool keep) noexcept {
  if (!keep) DropCopies();
  for (Chunk& chunk : chunks_ | std::views::values) {
    if (!chunk.memory || (keep && !chunk.copy)) continue;
    chunk.memory.reset();
    claim_.Shrink(claim_.size() - source_.chunk_bytes, /*leaving=*/true);
  }
}

Bytes Chunks::Park(const std::function<std::shared_ptr<ParkingSpot>()>& next_spot) {
  const Work work(*this);
  CopyQueue queue;
  Bytes copied = 0;
  for (auto& [offset, each] : chunks_) {
    Chunk& chunk = each;
    if (!chunk.memory) continue;
    const std::shared_ptr<ParkingSpot> spot = next_spot();
    const auto copy = [&, from = AddressOf(offset)](CUstream stream) {
      COMMPOOL_CUDA(cuMemcpyDtoHAsync, spot->data(), from, source_.chunk_bytes, stream);
    };
    queue.Add(copy, [this, &chunk, spot] {
      chunk.copy = spot;
      chunk.memory.reset();
      claim_.Shrink(claim_.size() - source_.chunk_bytes, /*leaving=*/true);
    });
    copied += source_.chunk_bytes;
  }
  queue.Finish();
  return copied;
}

Bytes Chunks::Unpark(const Hold& promise, const Deadline& deadline) {
  return MoveIn(/*parked=*/true, promise, deadline);
}

void Chunks::FillWithZeros(const Hold& promise, const Deadline& deadline) {
  MoveIn(/*parked=*/false, promise, deadline);
}

Bytes Chunks::MoveIn(bool parked, const Hold& promise, const Deadline& deadline) {
  const Work work(*this);
  CopyQueue queue;
  Bytes moved = 0;
  for (auto& [offset, each] : chunks_) {
    Chunk& chunk = each;
    if (chunk.memory || (chunk.copy != nullptr) != parked) continue;
    claim_.Grow(claim_.size() + source_.chunk_bytes, {.source = &promise}, StallLimit(deadline));
    chunk.cover.reset();
    const std::shared_ptr<Backing> memory = Make(offset, deadline);
    moved += source_.chunk_bytes;
    if (!source_.gpu) {
      chunk.memory = memory;
      continue;
    }
    const auto fill = [&, to = AddressOf(offset)](CUstream stream) {
      if (parked) {
        COMMPOOL_CUDA(cuMemcpyHtoDAsync, to, chunk.copy->data(), source_.chunk_bytes, stream);
      } else {
        COMMPOOL_CUDA(cuMemsetD8Async, to, 0, source_.chunk_bytes, stream);
      }
    };
    queue.Add(fill, [this, &chunk, memory] {
      chunk.memory = memory;
      if (!source_.frozen) chunk.copy.reset();
    });
  }
  queue.Finish();
  return moved;
}

// The pool has room. The GPU may have none, since it also holds what nobody has leased, and the
// driver takes a moment to free the memory of a process that has died.
std::shared_ptr<Backing> Chunks::Make(Bytes offset, const Deadline& deadline) {
  const CudaDevice* gpu = source_.gpu.get();
  if (gpu == nullptr)
    return std::make_shared<Backing>(range_, offset, source_.chunk_bytes,
                                     Backing::Source{.anonymous = true});
  for (;; std::this_thread::sleep_for(RunningTimeout::kSlice / 5)) {
    try {
      const GpuAllocation allocation = GpuAllocation::Create(gpu->gpu(), source_.chunk_bytes);
      return std::make_shared<Backing>(range_, offset, source_.chunk_bytes,
                                       Backing::Source{.gpu = gpu, .allocation = &allocation});
    } catch (const Failure& failure) {
      if (!failure.device_full()) throw;
      if (deadline.over()) {
        throw Failure(Code::kOutOfMemory, "cannot make a chunk of ",
                      FormatBytes(source_.chunk_bytes), " for region ", source_.label.name, ": ",
                      source_.pool,
                      " is full, although its pool is under its limit. Some process uses more of "
                      "it than it has leased: see nvidia-smi, or lower the limit.")
            .SetDeviceFull(true);
      }
    }
    CheckInterrupt();
  }
}

void Chunks::DropCopies() noexcept {
  for (Chunk& chunk : chunks_ | std::views::values) chunk.copy.reset();
}

void Chunks::Cover(bool covered) {
  if (!source_.gpu) return;
  const Work work(*this);
  std::optional<GpuAllocation> filler;
  for (auto& [offset, chunk] : chunks_) {
    chunk.cover.reset();
    if (!covered || chunk.memory) continue;
    if (!filler) filler.emplace(GpuAllocation::Create(source_.gpu->gpu(), source_.chunk_bytes));
    chunk.cover = std::make_unique<Backing>(
        range_, offset, source_.chunk_bytes,
        Backing::Source{.gpu = source_.gpu.get(), .allocation = &*filler});
  }
}

}  // namespace commpool::client
