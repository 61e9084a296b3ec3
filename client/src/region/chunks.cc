#include "client/src/region/chunks.h"

#include <algorithm>
#include <ranges>

#include "client/src/region/copy_queue.h"

namespace commpool::client {
namespace {

// Copying this much takes about as long as beginning a copy.
constexpr Bytes kSmallestGap = 64 << 10;

// Ends a long copy at Ctrl-C. The application's handler may have to wait for a lock, so it is not
// called for every chunk.
class Attention {
 public:
  void Pay() {
    if (!since_.over()) return;
    CheckInterrupt();
    since_ = Deadline(RunningTimeout::kSlice);
  }

 private:
  Deadline since_{RunningTimeout::kSlice};
};

}  // namespace

class Chunks::Work {
 public:
  explicit Work(Chunks& chunks) : chunks_(chunks), relaxed_(chunks.source_.gpu != nullptr) {
    if (chunks.source_.gpu) scope_.emplace(*chunks.source_.gpu);
  }
  Work(const Work&) = delete;

  ~Work() {
    const Bytes resident = chunks_.Count().resident;
    if (resident < chunks_.claim_.size()) chunks_.claim_.Shrink(resident, chunks_.state_);
  }

 private:
  Chunks& chunks_;
  const RelaxedCapture relaxed_;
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

void Chunks::Set(Chunk& chunk, std::shared_ptr<Backing> memory, std::shared_ptr<ParkingSpot> copy) {
  const auto count = [&](Bytes step) {
    if (chunk.memory) totals_.resident += step;
    if (chunk.copy) totals_.parked += step;
    if (chunk.copy && !chunk.memory) totals_.only_parked += step;
  };
  count(-source_.chunk_bytes);
  chunk.memory = std::move(memory);
  chunk.copy = std::move(copy);
  count(source_.chunk_bytes);
}

// A request that fails has still drawn on its source, so the spare room is asked only for what it
// has.
void Chunks::Grow(Bytes more, const Hold& room, const Spare& spare, Seconds timeout) {
  const Bytes total = claim_.size() + more;
  const auto from_pool = [&](Bytes to) {
    claim_.Grow(to, {.source = &room, .at_once = true}, timeout);
  };
  if (!spare.room || room) return from_pool(total);
  const MutexLock lock(spare.room->mutex);
  const Bytes there = spare.room->claim.size() / source_.chunk_bytes * source_.chunk_bytes;
  try {
    from_pool(spare.first ? total - std::min(more, there) : total);
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory || spare.first || there == 0) throw;
    from_pool(total - std::min(more, there));
  }
  claim_.Grow(total, {.source = &spare.room->claim, .at_once = true}, timeout);
}

void Chunks::Use(Bytes offset, Bytes size, const Hold& room, const Spare& spare, Seconds timeout) {
  const Bytes step = source_.chunk_bytes;
  if (const std::vector<Bytes> missing = Missing(offset, size); !missing.empty()) {
    const Work work(*this);
    Grow(missing.size() * step, room, spare, timeout);
    std::vector<std::shared_ptr<Backing>> made;
    made.reserve(missing.size());
    for (const Bytes at : missing) made.push_back(Make(at, Deadline({})));
    for (std::size_t i = 0; i < missing.size(); ++i) Set(chunks_[missing[i]], made[i], nullptr);
    unused_ += missing.size();
    totals_.all += missing.size() * step;
  }
  for (Bytes at = offset / step * step; at < offset + size; at += step) {
    if (chunks_.at(at).users++ == 0) --unused_;
  }
  used_[offset] = size;
  idle_.clear();
  NoteChanged(offset, size);
}

void Chunks::Unuse(Bytes offset, Bytes size) noexcept {
  used_.erase(offset);
  const auto end = chunks_.lower_bound(offset + size);
  for (auto chunk = std::prev(chunks_.upper_bound(offset)); chunk != end; ++chunk) {
    if (--chunk->second.users == 0) ++unused_;
  }
}

void Chunks::DropUnused(const Spare& spare) noexcept {
  if (std::exchange(unused_, 0) == 0) return;
  const RelaxedCapture relaxed(source_.gpu != nullptr);
  for (Chunk& chunk : chunks_ | std::views::values) {
    if (chunk.users == 0) Set(chunk, nullptr, nullptr);
  }
  std::erase_if(chunks_, [](const auto& entry) { return entry.second.users == 0; });
  totals_.all = chunks_.size() * source_.chunk_bytes;
  if (spare.room && spare.first && source_.session->reachable()) {
    const MutexLock lock(spare.room->mutex);
    Claim& back = spare.room->claim;
    Quietly([&] {  // Or else the room goes to the pool.
      back.Grow(back.size() + claim_.size() - totals_.resident,
                {.source = &claim_, .at_once = true}, RunningTimeout::kSlice);
    });
  }
  claim_.Shrink(totals_.resident, state_);
}

void Chunks::Synchronize() const {
  if (source_.gpu && claim_.size() > 0) source_.gpu->Synchronize();
}

void Chunks::Skip(std::vector<Span> idle) {
  std::ranges::sort(idle, {}, &Span::offset);
  idle_ = std::move(idle);
}

void Chunks::NoteChanged(Bytes offset, Bytes size) noexcept {
  const Bytes step = source_.chunk_bytes;
  const auto end = chunks_.lower_bound(offset + size);
  for (auto chunk = chunks_.lower_bound(offset / step * step); chunk != end; ++chunk) {
    if (chunk->second.memory) Set(chunk->second, chunk->second.memory, nullptr);
  }
}

Bytes Chunks::NextResident(Bytes offset) const {
  const auto found = std::find_if(chunks_.lower_bound(offset), chunks_.end(),
                                  [](const auto& entry) { return entry.second.memory != nullptr; });
  return found == chunks_.end() ? source_.address_bytes : found->first;
}

std::vector<Chunks::Span> Chunks::InUse(Bytes chunk) const {
  std::vector<Span> spans;
  const auto add = [&](Bytes begin, Bytes end) {
    if (begin >= end) return;
    if (spans.empty() || begin - spans.back().offset - spans.back().size >= kSmallestGap)
      spans.push_back({begin, 0});
    spans.back().size = end - spans.back().offset;
  };
  const Bytes last = chunk + source_.chunk_bytes;
  auto used = used_.upper_bound(chunk);
  if (used != used_.begin()) --used;
  for (; used != used_.end() && used->first < last; ++used) {
    Bytes begin = std::max(used->first, chunk);
    const Bytes end = std::min(used->first + used->second, last);
    auto idle = std::ranges::partition_point(
        idle_, [&](const Span& span) { return span.offset + span.size <= begin; });
    for (; idle != idle_.end() && idle->offset < end; ++idle) {
      add(begin, idle->offset);
      begin = std::max(begin, idle->offset + idle->size);
    }
    add(begin, end);
  }
  return spans;
}

std::vector<Chunks::Resident> Chunks::Residents() const {
  std::vector<Resident> residents;
  for (const auto& [offset, chunk] : chunks_) {
    if (!chunk.memory) continue;
    Resident& resident = residents.emplace_back(Resident{offset, 0});
    if (chunk.copy) continue;
    for (const Span& span : InUse(offset)) resident.to_copy += span.size;
  }
  return residents;
}

void Chunks::SetState(ClaimState state) noexcept {
  state_ = state;
  claim_.Shrink(claim_.size(), state_);
}

void Chunks::GiveUp(Chunk& chunk, std::shared_ptr<ParkingSpot> copy) noexcept {
  Set(chunk, nullptr, std::move(copy));
  state_.leaving -= std::min(state_.leaving, source_.chunk_bytes);
  claim_.Shrink(claim_.size() - source_.chunk_bytes, state_);
}

void Chunks::Vacate(std::span<const Bytes> offsets) noexcept {
  const RelaxedCapture relaxed(source_.gpu != nullptr);
  for (const Bytes offset : offsets) {
    const auto chunk = chunks_.find(offset);
    if (chunk != chunks_.end()) GiveUp(chunk->second, chunk->second.copy);
  }
}

void Chunks::VacateAll() noexcept {
  for (const auto& [offset, chunk] : chunks_) {
    if (chunk.memory) Vacate({&offset, 1});
  }
}

Bytes Chunks::Park(std::span<const Bytes> offsets,
                   const std::function<std::shared_ptr<ParkingSpot>()>& next_spot) {
  const Work work(*this);
  CopyQueue queue;
  Attention attention;
  Bytes copied = 0;
  for (const Bytes offset : offsets) {
    attention.Pay();
    Chunk& chunk = chunks_.at(offset);
    const std::shared_ptr<ParkingSpot> spot = next_spot();
    chunk.copied = InUse(offset);
    const auto copy = [&](CUstream stream) {
      for (const auto [at, size] : chunk.copied) {
        COMMPOOL_CUDA(cuMemcpyDtoHAsync, spot->data() + (at - offset), AddressOf(at), size, stream);
        copied += size;
      }
    };
    queue.Add(copy, [this, &chunk, spot] { GiveUp(chunk, spot); });
  }
  queue.Finish();
  return copied;
}

void Chunks::NoteKept() {
  state_ = {};
  claim_.NoteKept();
}

std::shared_ptr<Backing> Chunks::Draw(Bytes offset, const Hold& promise, const Deadline& deadline) {
  claim_.Grow(claim_.size() + source_.chunk_bytes, {.source = &promise}, StallLimit(deadline));
  chunks_.at(offset).cover.reset();
  return Make(offset, deadline);
}

Bytes Chunks::Unpark(const Hold& promise, const Deadline& deadline) {
  if (totals_.only_parked == 0) return 0;
  const Work work(*this);
  CopyQueue queue;
  Attention attention;
  Bytes copied = 0;
  for (auto& [place, each] : chunks_) {
    Chunk& chunk = each;
    const Bytes offset = place;
    if (chunk.memory || !chunk.copy) continue;
    attention.Pay();
    const std::shared_ptr<Backing> memory = Draw(offset, promise, deadline);
    const auto copy = [&](CUstream stream) {
      for (const auto [at, size] : chunk.copied) {
        const std::byte* from = chunk.copy->data() + (at - offset);
        COMMPOOL_CUDA(cuMemcpyHtoDAsync, AddressOf(at), from, size, stream);
        copied += size;
      }
    };
    queue.Add(copy, [this, &chunk, memory] {
      Set(chunk, memory, source_.frozen ? chunk.copy : nullptr);
    });
  }
  queue.Finish();
  return copied;
}

void Chunks::Fill(bool zeros, const Hold& promise, const Deadline& deadline) {
  if (totals_.resident == totals_.all && !zeros) return;
  const Work work(*this);
  CopyQueue queue;
  Attention attention;
  for (auto& [offset, chunk] : chunks_) {
    attention.Pay();
    const bool is_new = !chunk.memory;
    if (is_new) Set(chunk, Draw(offset, promise, deadline), nullptr);
    if (!zeros) continue;
    if (source_.gpu) {
      const auto fill = [&, to = AddressOf(offset)](CUstream stream) {
        COMMPOOL_CUDA(cuMemsetD8Async, to, 0, source_.chunk_bytes, stream);
      };
      queue.Add(fill, [] {});
    } else if (!is_new) {
      std::fill_n(data() + offset, source_.chunk_bytes, std::byte{0});
    }
  }
  queue.Finish();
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
      const GpuAllocation allocation =
          GpuAllocation::CreatePrivate(gpu->gpu(), source_.chunk_bytes);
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
  for (Chunk& chunk : chunks_ | std::views::values) Set(chunk, chunk.memory, nullptr);
}

void Chunks::Cover(bool covered) {
  if (!source_.gpu) return;
  const Work work(*this);
  std::optional<GpuAllocation> filler;
  for (auto& [offset, chunk] : chunks_) {
    chunk.cover.reset();
    if (!covered || chunk.memory) continue;
    if (!filler)
      filler.emplace(GpuAllocation::CreatePrivate(source_.gpu->gpu(), source_.chunk_bytes));
    chunk.cover = std::make_unique<Backing>(
        range_, offset, source_.chunk_bytes,
        Backing::Source{.gpu = source_.gpu.get(), .allocation = &*filler});
  }
}

}  // namespace commpool::client
