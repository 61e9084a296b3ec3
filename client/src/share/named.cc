#include "client/src/share/named.h"

#include <algorithm>

#include "client/src/memory/stream_order.h"

namespace commpool::client {

PoolInfo OpenPoolOf(Session& session, std::optional<int> gpu, Seconds timeout) {
  return session.OpenPool(gpu ? FindGpu(*gpu).uuid : "host", timeout);
}

NamedSlab::NamedSlab(std::optional<int> gpu, Grant& grant, Draft draft)
    : draft_(std::move(draft)),
      hold_(std::make_shared<Hold>(std::move(grant.hold))),
      size_(grant.size),
      version_(grant.version) {
  Taint();
  if (draft_.kept && grant.slab != 0) loan_.emplace(draft_.kept, grant);
  if (!grant.fd) throw NoFdToSpare();
  const Access access = grant.read_only ? Access::kRead : Access::kWrite;
  std::optional<RelaxedCapture> relaxed;
  if (gpu) {
    gpu_.emplace(*gpu);
    relaxed.emplace();
  }
  // A server may load its weights, and then fork its workers.
  if (version_ && grant.read_only && !gpu) forks_before_ = ForkCount();
  const auto map = [&] {
    was_kept_ = false;
    return std::make_shared<Mapping>(grant.size,
                                     Backing::Source{.gpu = gpu_ ? &*gpu_ : nullptr,
                                                     .fd = grant.fd->get(),
                                                     .access = access,
                                                     .inherited = forks_before_.has_value()});
  };
  mapping_ = loan_ ? loan_->Take<Mapping>(map) : map();
  hold_->SetUnclean(false);
}

NamedSlab::~NamedSlab() {
  std::optional<RelaxedCapture> relaxed;
  if (gpu_) relaxed.emplace();
  mapping_.reset();
  if (forks_before_ && forks_before_ != ForkCount()) Taint();
}

void NamedSlab::Publish() {
  session().Publish(hold());
  if (draft_.kept) draft_.kept->HoldLatest(draft_.name, hold_);
}

void NamedSlab::Await(std::span<void* const> streams, Seconds limit) const {
  if (!gpu_) return;
  const RelaxedCapture relaxed;
  StreamOrder order(*gpu_);
  const StreamOrder::Memory memory(mapping_->data(), size_);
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
