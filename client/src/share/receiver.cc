#include "client/src/share/receiver.h"

#include <sys/socket.h>

namespace commpool::client {
namespace {

// For the daemon to learn that a sender has died, or to be given its door again.
constexpr std::chrono::milliseconds kKnockPause(2);

constexpr const char* kHoldsBoth =
    "this reader still holds data in both buckets, so the sender has no room. Copy the tensors "
    "that you keep.";

}  // namespace

Receiver::Receiver(const std::shared_ptr<Session>& session, std::string name,
                   std::optional<int> gpu, std::uint32_t note_format, Seconds timeout)
    : name_(std::move(name)), note_format_(note_format), timeout_(timeout) {
  const Deadline deadline(timeout);
  const PoolInfo pool = OpenPoolOf(*session, gpu, timeout);
  page_ = pool.granularity;
  for (;;) {
    Grant grant = session->Open(pool.name, name_, OpenMode::kReceive, deadline.left());
    slab_ = std::make_shared<NamedSlab>(gpu, grant);
    bucket_ = grant.size / 2;
    read_only_ = grant.read_only;
    if (Knock(deadline)) return;
    slab_.reset();
    if (deadline.over()) {
      throw Failure(Code::kTimeout, "waited ", timeout.count(), " s to receive \"", name_,
                    "\": its sender takes no more readers");
    }
    std::this_thread::sleep_for(kKnockPause);
    CheckInterrupt();
  }
}

// Its parcels keep the pipe, and the sender must hear at once that nobody reads it.
Receiver::~Receiver() { ::shutdown(progress_->pipe.fd(), SHUT_RDWR); }

bool Receiver::Knock(const Deadline& deadline) {
  {
    const Pipe door(slab_->session().FetchDoor(slab_->hold(), deadline.left()));
    if (door.fd() < 0) return false;
    auto [ours, theirs] = Pipe::NewPair();
    if (door.Send({Signal::Kind::kKnock, ::getpid(), note_format_}, {}, theirs.fd()) != Io::kDone)
      return false;
    progress_->pipe = std::move(ours);
  }
  const std::optional<Pipe::Received> welcome = Receive(deadline.left(), "a welcome");
  if (welcome) sender_ = welcome->signal.pid;
  return welcome.has_value();
}

std::unique_ptr<View> Receiver::Next(std::string_view& note) {
  if (!slab_) return nullptr;
  const std::optional<Pipe::Received> received =
      broken_ ? std::nullopt : Receive(timeout_, "the next parcel");
  if (!received) {
    throw Failure(Code::kUnavailable, "the sender of \"", name_, "\" (pid ", sender_,
                  ") died or gave up before the end, so what has come is incomplete.",
                  HoldsBothBuckets() ? Cat(" It may have timed out: ", kHoldsBoth) : "");
  }
  const Signal& signal = received->signal;
  broken_ = true;
  if (signal.kind != Signal::Kind::kEnd) {
    std::unique_ptr<View> parcel = Take(signal.first, signal.second);
    note = received->note;
    broken_ = false;
    return parcel;
  }
  slab_.reset();  // First, so that the sender's next hand-off finds the slab warm.
  const auto told = [this] {
    return progress_->pipe.Send({Signal::Kind::kDone}) != Io::kWouldBlock;
  };
  PollUntil(timeout_, told);
  return nullptr;
}

std::optional<Pipe::Received> Receiver::Receive(Seconds limit, std::string_view awaited) {
  const Pipe* pipe = &progress_->pipe;
  for (RunningTimeout running(limit);; Pipe::Await({&pipe, 1})) {
    {
      const MutexLock lock(progress_->mutex);
      if (progress_->untold) progress_->Tell();
    }
    Pipe::Received received{};
    const Io io = pipe->Receive(storage_, received);
    if (io == Io::kDone) return received;
    if (io == Io::kClosed) return std::nullopt;
    if (!running.Spent()) continue;
    throw Failure(
        Code::kTimeout, "waited ", timeout_.count(), " s for ", awaited, " of \"", name_, "\": ",
        HoldsBothBuckets() ? kHoldsBoth
                           : "its sender is slow or stopped, or is waiting for another reader.");
  }
}

bool Receiver::HoldsBothBuckets() const {
  const MutexLock lock(progress_->mutex);
  return progress_->live[0] > 0 && progress_->live[1] > 0;
}

std::unique_ptr<View> Receiver::Take(Bytes offset, Bytes size) {
  const Bytes bucket = offset / bucket_;
  if (bucket > 1 || size > (bucket + 1) * bucket_ - offset) {
    throw Failure(Code::kInternal, "the sender of \"", name_, "\" named bytes outside its buckets");
  }
  // A private mapping loses its pages at each release, along with what was written to them.
  const Bytes pages = RoundUp(size, page_);
  if (read_only_ || offset + pages > filled_.at(bucket)) {
    slab_->backing().Fill(offset, pages);
    filled_.at(bucket) = offset + pages;
  }
  Backing& backing = slab_->backing();  // The view keeps it.
  const auto on_release = [progress = progress_, &backing, bucket, offset, pages](bool finished) {
    backing.Revert(offset, pages);
    const MutexLock lock(progress->mutex);
    if (!finished) {
      ::shutdown(progress->pipe.fd(), SHUT_RDWR);  // The bucket can never be said to be free.
    } else if (--progress->live.at(bucket) == 0) {
      progress->let_go.at(bucket) = progress->taken.at(bucket);
      progress->Tell();
    }
  };
  auto parcel = std::make_unique<View>(slab_, offset, size, on_release);
  const MutexLock lock(progress_->mutex);
  ++progress_->taken.at(bucket);
  ++progress_->live.at(bucket);
  return parcel;
}

// The counts are totals, so one that cannot be sent now is made up for by the next.
void Receiver::Progress::Tell() {
  const Signal signal{Signal::Kind::kLetGo, 0, let_go[0], let_go[1]};
  Io io = Io::kWouldBlock;
  Quietly([&] { io = pipe.Send(signal); });
  untold = io == Io::kWouldBlock;
}

}  // namespace commpool::client
