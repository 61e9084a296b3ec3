#include "client/src/share/named.h"

#include <algorithm>

#include "client/src/memory/stream_order.h"

namespace commpool::client {

PoolInfo OpenPoolOf(Session& session, std::optional<int> gpu, Seconds timeout) {
  return session.OpenPool(gpu ? FindGpu(*gpu).uuid : "host", timeout);
}

NamedSlab::NamedSlab(std::optional<int> gpu, Grant& grant, Keeping keeping)
    : keeping_(std::move(keeping)),
      hold_(std::make_shared<Hold>(std::move(grant.hold))),
      size_(grant.size),
      version_(grant.version),
      stamp_(grant.stamp),
      access_(grant.read_only ? Access::kRead : Access::kWrite) {
  Taint();
  if (keeping_.kept && grant.slab != 0) loan_.emplace(keeping_.kept, grant);
  if (!grant.fd) throw NoFdToSpare();
  if (gpu) gpu_.emplace(*gpu);
  const RelaxedCapture relaxed(gpu.has_value());
  // A server may load its weights, and then fork its workers.
  if (version_ && grant.read_only && !gpu) forks_before_ = ForkCount();
  const auto make = [] { return std::make_shared<Kept>(); };
  kept_ = loan_ ? loan_->Take<Kept>(make) : make();
  std::shared_ptr<Mapped>& mapped = grant.read_only ? kept_->to_read : kept_->to_write;
  was_kept_ = mapped != nullptr;
  if (!was_kept_) {
    mapped = std::make_shared<Mapped>(grant.size, Backing::Source{.gpu = gpu_ ? &*gpu_ : nullptr,
                                                                  .fd = grant.fd->get(),
                                                                  .access = access_,
                                                                  .shared = loan_.has_value()});
  }
  mapped_ = mapped;
  if (forks_before_) backing().SetInherited(true);
  if (forks_before_ && loan_) {
    trap_.emplace(data(), size_, grant.fd->get(), [this, made = ForkGuard()] {
      if (!made.IsHere()) return;
      const MutexLock lock(mapped_->mutex);
      if (mapped_->pin) mapped_->pin->gpu().Synchronize();  // It may be copying the memory.
      mapped_->pin.reset();
      mapped_->written = true;
    });
  }
  hold_->SetUnclean(false);
}

NamedSlab::~NamedSlab() {
  const RelaxedCapture relaxed(gpu_.has_value());
  if (forks_before_) backing().SetInherited(false);  // The mapping may be kept.
  trap_.reset();
  if (mapped_->written) kept_->to_read.reset();
  kept_.reset();
  mapped_.reset();
  if (forks_before_ && forks_before_ != ForkCount()) Taint();
}

void NamedSlab::Publish() {
  session().Publish(hold());
  if (keeping_.kept) keeping_.kept->HoldLatest(keeping_.name, hold_);
}

void NamedSlab::PinFor(int gpu) {
  if (gpu_ || (access_ == Access::kRead && !loan_)) {
    throw Failure(Code::kFailedPrecondition,
                  "only host memory can be pinned, and a reader's only if it was fetched as "
                  "pinnable");
  }
  const MutexLock lock(mapped_->mutex);
  if (mapped_->pin || mapped_->written) return;
  mapped_->pin.emplace(std::make_shared<const CudaDevice>(gpu), mapped_->mapping, size_, access_);
}

void NamedSlab::Await(std::span<void* const> streams, Seconds limit) const {
  if (!gpu_) return;
  const RelaxedCapture relaxed;
  StreamOrder order(*gpu_);
  const StreamOrder::Memory memory(data(), size_);
  for (void* stream : streams) order.End(memory, stream);
  order.Finish(memory, limit);
}

NamedSlab& View::slab() const {
  fork_guard_.Check();
  return *slab_;
}

void View::RecordStream(void* stream) {
  if (!slab().on_gpu()) return;
  const MutexLock lock(mutex_);
  if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
}

void View::Finish(void* stream, Seconds limit) {
  RecordStream(stream);
  std::vector<void*> streams;
  {
    const MutexLock lock(mutex_);
    streams = streams_;
  }
  slab_->Await(streams, limit);
}

void View::Release(void* stream) noexcept {
  if (!fork_guard_.IsHere() || Exiting()) return;
  bool finished = false;
  try {
    Finish(stream);
    finished = true;
  } catch (const Failure& failure) {
    // After a driver error no work is left running, but none is known to have ended well.
    if (failure.code() != Code::kInternal) return;
    slab_->Taint();
  }
  if (on_release_) on_release_(finished);
  delete this;
}

}  // namespace commpool::client
