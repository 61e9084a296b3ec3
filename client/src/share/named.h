// Slabs that processes share by name, and the buffers that show them.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "client/src/base/handle.h"
#include "client/src/memory/pin.h"
#include "client/src/memory/write_trap.h"
#include "client/src/session/kept_slabs.h"
#include "common/mutex.h"

namespace commpool::client {

// Opens the pool of the GPU of that ordinal, or of the host. It creates no CUDA context.
PoolInfo OpenPoolOf(Session& session, std::optional<int> gpu, Seconds timeout);

// One hold on a named lease, and its mapping. Thread-safe.
class NamedSlab {
 public:
  // For a session that keeps the slabs of versions mapped: a writer, or a reader that pins.
  struct Keeping {
    std::shared_ptr<KeptSlabs> kept;
    std::string name;  // With its pool.
  };

  // Takes the grant's hold, and gives it back if this throws.
  NamedSlab(std::optional<int> gpu, Grant& grant, Keeping keeping = {});
  NamedSlab(const NamedSlab&) = delete;
  ~NamedSlab();

  Session& session() const { return hold_->session(); }
  const Hold& hold() const { return *hold_; }
  std::byte* data() const { return mapped_->mapping.data(); }
  Backing& backing() const { return mapped_->mapping.backing; }
  bool on_gpu() const { return gpu_.has_value(); }
  std::optional<std::int64_t> version() const { return version_; }
  std::uint64_t stamp() const { return stamp_; }
  // Whether it was mapped already, for an earlier version.
  bool was_kept() const { return was_kept_; }

  void Publish();
  // Pins a host slab, unless it is pinned already, for as long as it stays mapped.
  void PinFor(int gpu);

  // Blocks until the work that is now on `streams` is done.
  void Await(std::span<void* const> streams, Seconds limit) const;
  // Work on the slab is not known to have ended well, so the daemon must not reuse it.
  void Taint() { hold_->SetUnclean(true); }

 private:
  struct Mapped {
    Mapped(Bytes size, const Backing::Source& source) : mapping(size, source) {}

    Mapping mapping;
    Mutex mutex;
    std::optional<Pin> pin COMMPOOL_GUARDED_BY(mutex);
    std::atomic<bool> written = false;  // By a reader, whose own copy it has become.
  };
  // One session may both write and read a slab, each through a mapping of its own.
  struct Kept {
    std::shared_ptr<Mapped> to_write;
    std::shared_ptr<Mapped> to_read;
  };

  const Keeping keeping_;
  const std::shared_ptr<const Hold> hold_;
  const Bytes size_;
  const std::optional<std::int64_t> version_;
  const std::uint64_t stamp_;
  const Access access_;
  std::optional<unsigned> forks_before_;  // Set if a forked child keeps the mapping.
  bool was_kept_ = true;
  std::optional<CudaDevice> gpu_;
  std::optional<KeptSlabs::Loan> loan_;
  std::shared_ptr<Kept> kept_;
  std::shared_ptr<Mapped> mapped_;
  std::optional<WriteTrap> trap_;
};

// A range of a named slab, as a commpool_buffer. Thread-safe.
class View final : public UngroupedBuffer {
 public:
  // The longest wait for a view's streams.
  static constexpr Seconds kStreamLimit{300};

  // Runs at the release. Its argument is whether the view's streams are known to be done.
  using OnRelease = std::function<void(bool)>;

  View(std::shared_ptr<NamedSlab> slab, Bytes offset, Bytes size, OnRelease on_release = {})
      : UngroupedBuffer(offset, size), slab_(std::move(slab)), on_release_(std::move(on_release)) {}

  std::byte* data() const override { return slab_->data() + offset(); }
  bool IsRevoked() const override { return slab().hold().revoked(); }
  // Throws in a forked child.
  NamedSlab& slab() const;

  void RecordStream(void* stream) override;
  // Blocks until the work that is now on `stream` and on the recorded ones is done.
  void Finish(void* stream, Seconds limit = kStreamLimit);

  // Finishes, and deletes the view. One whose streams may still be running stays for ever.
  void Release(void* stream) noexcept override;

 private:
  const ForkGuard fork_guard_;
  std::shared_ptr<NamedSlab> slab_;
  const OnRelease on_release_;
  Mutex mutex_;
  std::vector<void*> streams_ COMMPOOL_GUARDED_BY(mutex_);
};

}  // namespace commpool::client
