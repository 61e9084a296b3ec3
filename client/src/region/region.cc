#include "client/src/region/region.h"

#include <bit>

#include "client/src/base/full_device.h"
#include "client/src/region/lender.h"
#include "common/cuda_driver.h"
#include "common/random.h"

namespace commpool::client {
namespace {

constexpr SlabId kWholeRange{1};

// A full pool is 256 to 512 chunks: enough for two copies to overlap nearly throughout, and few
// enough for the daemon's calls not to count. It depends only on the limits, so that processes
// which share a GPU can use each other's host slabs.
Bytes ChunkBytes(const PoolInfo& pool, const PoolInfo& host) {
  const Bytes most = std::min(pool.limit / 256, host.limit / 16);
  return RoundUp(std::bit_floor(std::clamp<Bytes>(most, 2 << 20, 256 << 20)), pool.granularity);
}

Chunks::Source SourceFor(const std::shared_ptr<Session>& session, const RegionConfig& config) {
  const auto gpu = config.gpu ? std::make_shared<const CudaDevice>(*config.gpu) : nullptr;
  const PoolInfo host = session->OpenPool("host");
  const PoolInfo pool = gpu ? session->OpenPool(gpu->gpu().uuid) : host;
  std::size_t device_bytes = std::clamp<Bytes>(host.limit, Bytes{16} << 30, Bytes{1} << 40);
  if (gpu) COMMPOOL_CUDA(cuDeviceTotalMem, &device_bytes, gpu->gpu().device);
  GroupLabel label = config.label;
  label.id = RandomId();
  const Bytes chunk = ChunkBytes(pool, host);
  // Addresses cost little, and buffers that come and go leave holes among them.
  return {session, gpu, pool.name, label, chunk, RoundUp(4 * device_bytes, chunk), config.frozen};
}

}  // namespace

class Region::Buffer final : public UngroupedBuffer {
 public:
  Buffer(Region& region, Bytes offset, Bytes size)
      : UngroupedBuffer(offset, size), region_(region.shared_from_this(), &region) {}

  std::byte* data() const override { return region_->chunks_.data() + offset(); }
  bool IsRevoked() const override { return region_->Stats().revoked != 0; }
  // Every stream is waited for anyway.
  void RecordStream(void* /*stream*/) override { region_->fork_guard.Check(); }

  void Release(void* stream) noexcept override {
    if (!region_->fork_guard.IsHere() || Exiting()) return;
    region_->Give(offset(), size(), stream);
    delete this;
  }

 private:
  const std::shared_ptr<Region> region_;
};

void Region::Access::Enter(Seconds timeout, bool even_if_closed) {
  const MutexLock lock(region_.mutex_);
  region_.gate_.Await(region_.mutex_, &timeout);
  if (!even_if_closed) region_.CheckOpen();
  region_.gate_.Enter();
  entered_ = true;
}

void Region::Access::PrepareToLend() const {
  if (region_.lender_) region_.lender_->Add({region_.shared_from_this(), &region_});
}

void Region::Access::Lend() const {
  if (!CanLeave(state().kept) || chunks().Count().resident == 0 || !region_.lender_) return;
  // Only a call that has failed comes here unprepared. If this fails too, its chunks stay.
  if (Quietly([&] { PrepareToLend(); })) chunks().SetState({.lazy = true});
}

Region::Region(const std::shared_ptr<Session>& session, std::shared_ptr<KeptSlabs> kept,
               std::shared_ptr<Lender> lender, RegionConfig config)
    : config_(std::move(config)),
      kept_(std::move(kept)),
      lender_(std::move(lender)),
      chunks_(SourceFor(session, config_)),
      stats_{.base = chunks_.data(),
             .address_bytes = source().address_bytes,
             .chunk_bytes = source().chunk_bytes},
      use_{source().label, source().pool} {
  arena_.Add(kWholeRange, source().address_bytes);
  reporting_ = session->Report([this] {
    const MutexLock lock(mutex_);
    RegionUse use = use_;
    use_.switch_is_new = false;
    return use;
  });
  session->ReportNow();
}

// It waits for room as a claim of its own, which the region's claim then draws on.
UngroupedBuffer* Region::NewBuffer(Bytes size, void* stream, Seconds timeout) {
  const Deadline deadline(timeout);
  const bool may_wait = timeout > Seconds::zero();
  const Access outside(*this);
  if (may_wait && Stats().suspended != 0) std::ignore = outside.BeginSwitch(timeout);  // A resume.
  // The room is often in the application's own cache.
  auto empty_cache = source().gpu ? full_device_handler.load() : nullptr;
  for (Hold room;;) {
    const Bytes had = room.size();
    Bytes lacking = 0;
    try {
      const std::optional<Bytes> offset =
          Take(size, stream, std::exchange(room, {}), deadline.left(), lacking);
      if (offset) return new Buffer(*this, *offset, size);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory) throw;
      if (empty_cache != nullptr) {
        std::exchange(empty_cache, nullptr)();
        continue;
      }
      if (failure.device_full()) {
        if (deadline.over()) throw;
        std::this_thread::sleep_for(RunningTimeout::kSlice);
        CheckInterrupt();
        continue;
      }
      if (!may_wait || lacking <= had || !CouldFit(lacking, deadline.left())) throw;
    }
    const GroupLabel label{.name = config_.label.name, .job = config_.label.job};
    room = source().session->Claim(source().pool, lacking, label, {}, deadline.left());
  }
}

bool Region::CouldFit(Bytes more, Seconds timeout) {
  return Stats().size_bytes + more <= source().session->OpenPool(source().pool, timeout).limit;
}

commpool_allocator Region::Allocator() {
  CheckOpen();
  if (!source().gpu)
    throw Failure(Code::kUnsupported, "only a region on a GPU has a segment allocator");
  return Open();
}

void* Region::Allocate(Bytes size, int device, void* stream) {
  if (device != config_.gpu) {
    throw Failure(Code::kInvalidArgument, "it is wanted on cuda:", device, ", but region ",
                  config_.label.name, " is on cuda:", config_.gpu.value_or(0));
  }
  Bytes lacking = 0;
  std::byte* segment = chunks_.data() + Take(size, stream, {}, {}, lacking).value();
  const MutexLock lock(mutex_);
  segments_[segment] = size;
  stats_.segment_bytes += size;
  return segment;
}

void Region::Free(void* segment, void* stream) {
  if (!fork_guard.IsHere()) return;
  Bytes size = 0;
  {
    const MutexLock lock(mutex_);
    size = segments_.extract(segment).mapped();
    stats_.segment_bytes -= size;
  }
  Give(static_cast<std::byte*>(segment) - chunks_.data(), size, stream);
}

// Returns the offset, and waits for no room. If there is none it throws, and `lacking` says how
// much would do. Returns nullopt instead of waiting out a `timeout` for a daemon that is away.
std::optional<Bytes> Region::Take(Bytes size, void* stream, const Hold& room, Seconds timeout,
                                  Bytes& lacking) {
  const Deadline deadline(timeout);
  Access access(*this);
  CheckSize(size);
  const std::string& name = config_.label.name;
  if (IsCapturing(stream)) {
    throw Failure(Code::kUnsupported, "cannot allocate in region ", name,
                  " while the stream is capturing a CUDA graph: allocate first, then capture");
  }
  CheckOpen();
  const bool was_suspended = Stats().suspended != 0;  // A resume may have the Access for long.
  if (!was_suspended) access.Enter(timeout);
  if (was_suspended || state_.suspended) {
    throw Failure(Code::kFailedPrecondition, "cannot allocate while region ", name,
                  " is suspended: resume it first");
  }
  Reclaim(Reclaiming::kAddresses);
  const std::optional<Range> range = arena_.Take(RoundUp(size, kAlignment));
  if (!range) {
    throw Failure(Code::kOutOfMemory, "cannot allocate ", FormatBytes(size), " in region ", name,
                  ": with the ", FormatBytes(chunks_.Count().all),
                  " that it already has, that is more than its device holds");
  }
  bool taken = false;
  const ScopeGuard undo([&] {
    if (!taken) arena_.Give(*range);
  });
  lacking = chunks_.Lacking(range->offset, range->size);
  if (lacking > 0 && timeout > Seconds::zero() && !source().session->reachable())
    return std::nullopt;
  chunks_.Use(range->offset, range->size, room, spare(), deadline.left());
  taken = true;
  const MutexLock lock(mutex_);
  stats_.live_bytes += size;
  return range->offset;
}

// Giving a chunk back waits for the GPU, which a capture forbids. A later call does it then.
void Region::Give(Bytes offset, Bytes size, void* stream) noexcept {
  bool later = true;
  Quietly([&] { later = IsCapturing(stream); });  // If that fails, it may be.
  {
    const MutexLock lock(mutex_);
    stats_.live_bytes -= size;
    released_.push_back({kWholeRange, offset, RoundUp(size, kAlignment)});
    if (later || gate_.busy()) return;
    gate_.Enter();
  }
  EndAccess();
}

bool Region::IsCapturing(void* stream) const {
  if (!source().gpu) return false;
  const CudaDevice::Scope scope(*source().gpu);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  COMMPOOL_CUDA(cuStreamIsCapturing, static_cast<CUstream>(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Waits for the GPU only if there is some of `what` to get back.
void Region::Reclaim(Reclaiming what) {
  {
    const MutexLock lock(mutex_);
    for (const Range& range : std::exchange(released_, {})) {
      chunks_.Unuse(range.offset, range.size);
      in_flight_.push_back(range);
    }
  }
  if (in_flight_.empty() || (what != Reclaiming::kAddresses && chunks_.unused() == 0)) return;
  // The work on a suspended region has ended.
  if (!state_.suspended) {
    if (what == Reclaiming::kNothing) return;
    chunks_.Synchronize();
  }
  for (const Range& range : std::exchange(in_flight_, {})) arena_.Give(range);
  chunks_.DropUnused(state_.suspended ? Chunks::Spare{} : spare());
}

void Region::EndAccess() noexcept {
  bool has_news = false;
  for (bool again = true; again;) {
    const bool waits = !config_.trimmed_by_caller || !source().gpu;
    // If this fails, the next call tries again.
    Quietly([&] { Reclaim(waits ? Reclaiming::kChunks : Reclaiming::kNothing); });
    if (closed && kept_) {
      chunks_.DropCopies();
      if (state_.suspended && source().gpu) chunks_.VacateAll();
      lender_.reset();
      kept_.reset();
      reporting_ = {};
      has_news = true;
    }
    const Chunks::Totals totals = chunks_.Count();
    const MutexLock lock(mutex_);
    stats_.size_bytes = use_.size = totals.all;
    stats_.resident_bytes = totals.resident;
    stats_.parked_bytes = totals.parked;
    stats_.lazy = chunks_.lazy() && totals.resident > 0 ? 1 : 0;
    stats_.unused_bytes = chunks_.unused();
    stats_.suspended = state_.suspended ? 1 : 0;
    claim_ = chunks_.claim().id();
    // A region that is held lazily in full is the most common, and costs the daemon no report.
    const bool suspended = state_.suspended && !(chunks_.lazy() && totals.resident == totals.all);
    has_news |= std::exchange(use_.suspended, suspended) != suspended;
    if (const std::optional<Switch> last = std::exchange(state_.new_switch, std::nullopt)) {
      use_.last_switch = last;
      use_.switch_is_new = true;
      has_news |= last->copied > 0 || last->wait > RunningTimeout::kSlice;
      stats_.wait_seconds = last->wait.count();
      stats_.copy_seconds = last->copy.count();
      stats_.copied_bytes = last->copied;
    }
    again = !released_.empty() || (closed && kept_);
    if (!again) gate_.Leave();
  }
  if (has_news) source().session->ReportNow();
}

void Region::SetSpareRoom(std::weak_ptr<SpareRoom> spare, bool first) {
  const MutexLock lock(mutex_);
  spare_ = std::move(spare);
  spare_is_first_ = first;
}

Chunks::Spare Region::spare() {
  const MutexLock lock(mutex_);
  return {spare_.lock(), spare_is_first_};
}

bool Region::IsSwitching() {
  const MutexLock lock(mutex_);
  return switching_.busy();
}

void Region::Trim() {
  WithChunks([this](Chunks& /*chunks*/) { Reclaim(Reclaiming::kChunks); });
}

void Region::WithChunks(const std::function<void(Chunks&)>& change) {
  Access access(*this);
  access.Enter({}, /*even_if_closed=*/true);
  change(chunks_);
}

void Region::CheckOpen() const {
  fork_guard.Check();
  if (closed) throw Failure(Code::kFailedPrecondition, "region ", config_.label.name, " is closed");
}

void Region::Shut() noexcept {
  if (!fork_guard.IsHere() || Exiting()) return;
  Close();
  {
    const MutexLock lock(mutex_);
    if (closed.exchange(true) || gate_.busy()) return;
    gate_.Enter();
  }
  EndAccess();
}

commpool_region_stats Region::Stats() {
  fork_guard.Check();
  const MutexLock lock(mutex_);
  commpool_region_stats stats = stats_;
  stats.revoked = source().session->holds().IsRevoked(claim_) ? 1 : 0;
  stats.wanted = source().session->heard_wanted() ? 1 : 0;
  return stats;
}

}  // namespace commpool::client
