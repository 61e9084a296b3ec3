#include "client/src/share/sender.h"

#include <algorithm>

#include "client/src/base/full_device.h"
#include "client/src/base/types.h"
#include "commpool/commpool.h"

namespace commpool::client {
namespace {

constexpr Bytes kDefaultBucket = 256 << 20;
// A fresh host page costs ten times what copying into it does, so parcels are small there: the
// reader starts early, and the same pages come round again. On a GPU each costs a synchronisation.
constexpr Bytes kHostParcel = 4 << 20;
// Below this a hand-off is so slow that it is better to wait for room.
constexpr Bytes kLeastDefaultBucket = 1 << 20;

// The two leave half of the free room to others.
Bytes DefaultBucket(const PoolInfo& pool) {
  const Bytes room = pool.limit - std::min(pool.limit, pool.taken);
  const Bytes most = std::clamp<Bytes>(pool.limit / 8, 1, kDefaultBucket);
  return std::min(most, std::max(room / 4, kLeastDefaultBucket));
}

}  // namespace

Sender::Sender(const std::shared_ptr<Session>& session, Config config)
    : config_(std::move(config)) {
  const Deadline deadline(config_.timeout);
  const PoolInfo pool = OpenPoolOf(*session, config_.gpu, deadline.left());
  if (config_.bucket == 0) config_.bucket = DefaultBucket(pool);
  config_.bucket = RoundUp(config_.bucket, pool.granularity);
  // A reader's write copies a whole host page, which must not hide the start of the next parcel.
  alignment_ = config_.gpu ? kAlignment : pool.granularity;
  Grant grant = RetryIfDeviceFull([&] {
    return session->Create(pool.name, config_.name, 2 * config_.bucket, std::nullopt,
                           deadline.left());
  });
  slab_ = std::make_shared<NamedSlab>(config_.gpu, grant);
  Gather(pool.name, deadline);
}

void Sender::Gather(const std::string& pool, const Deadline& deadline) {
  const std::pair<Pipe, Pipe> door = Pipe::NewPair();
  Session& session = slab_->session();
  std::optional<std::uint64_t> published_on;
  const auto all_came = [&] {
    Greet(door.first);
    if (std::ssize(readers_) == config_.readers) return true;
    if (slab_->hold().revoked()) {
      throw Failure(Code::kUnavailable, "cannot send \"", config_.name, "\" on ", pool,
                    ": an operator has revoked it, so no more readers can come");
    }
    // A door does not outlast a restart of the daemon.
    if (const std::uint64_t connection = session.connection(); published_on != connection) {
      published_on = connection;
      // A reader that is alone can harm nobody, and is spared the cost of a private mapping.
      session.Publish(slab_->hold(), door.second.fd(), config_.readers == 1, deadline.left());
    }
    return false;
  };
  if (!Await(deadline.left(), all_came, &door.first)) {
    session.AwaitDaemon(deadline.left());
    throw Failure(Code::kTimeout, "waited ", config_.timeout.count(), " s to send \"", config_.name,
                  "\" on ", pool, ": ", readers_.size(), " of ", config_.readers, " readers came");
  }
  // Whoever comes now waits for the next hand-off of this name.
  session.TryUnlink(pool, config_.name, slab_->hold());
}

void Sender::Greet(const Pipe& door) {
  std::array<char, 256> storage{};
  Pipe::Received knock{};
  while (std::ssize(readers_) < config_.readers && door.Receive(storage, knock) == Io::kDone) {
    if (!knock.fd) throw NoFdToSpare();
    Reader reader{Pipe(std::move(knock.fd)), knock.signal.pid};
    if (reader.pipe.Send({Signal::Kind::kWelcome, ::getpid(), config_.bucket}) == Io::kDone) {
      readers_.push_back(std::move(reader));
      note_format_ = std::min(note_format_, knock.signal.first);
    }
  }
}

std::unique_ptr<View> Sender::Next(Bytes least) {
  CheckUnfinished();
  if (least > config_.bucket) {
    throw Failure(Code::kInvalidArgument, "a parcel of ", least, " bytes does not fit a bucket of ",
                  config_.bucket, ": send it in pieces");
  }
  least = RoundUp(std::max<Bytes>(least, 1), alignment_);
  std::optional<int> found;
  if (!Await(config_.timeout, [&] { return (found = FindRoom(least)).has_value(); })) {
    const auto holds_older = [this](const Reader& reader) {
      return reader.let_go[1 - current_] != buckets_[1 - current_].parcels;
    };
    throw Late(holds_older,
               "still holds data in both buckets, and a bucket is reused only once every reader "
               "has let go of it. It is slow or stopped, or must copy the tensors that it keeps");
  }
  current_ = *found;
  Bucket& bucket = buckets_[current_];
  const Bytes start = current_ * config_.bucket;
  Bytes size = config_.bucket - bucket.used;
  if (!slab_->on_gpu()) size = std::min(size, std::max(least, kHostParcel));
  if (const Bytes end = bucket.used + size; end > bucket.filled) {
    slab_->backing().Fill(start + bucket.filled, end - bucket.filled);
    bucket.filled = end;
  }
  auto room = std::make_unique<View>(slab_, start + bucket.used, size);
  room_ = room.get();
  return room;
}

std::optional<int> Sender::FindRoom(Bytes least) {
  for (const int i : {0, 1}) {
    const auto let_go = [&](const Reader& each) { return each.let_go[i] == buckets_[i].parcels; };
    if (!std::ranges::all_of(readers_, let_go)) continue;
    buckets_[i].used = 0;
    return i;
  }
  for (const int i : {current_, 1 - current_}) {
    if (buckets_[i].used + least <= config_.bucket) return i;
  }
  return std::nullopt;
}

void Sender::Post(View& room, Bytes size, std::string_view note, void* stream) {
  CheckUnfinished();
  if (&room != room_ || &room.slab() != slab_.get()) {
    throw Failure(Code::kInvalidArgument,
                  "a sender can post only the buffer that it took last, and only once");
  }
  if (size > room.size() || note.size() > COMMPOOL_MAX_NOTE_BYTES) {
    throw Failure(Code::kInvalidArgument, "cannot post ", size, " bytes with a note of ",
                  note.size(), ": the room has ", room.size(), ", and a note at most ",
                  COMMPOOL_MAX_NOTE_BYTES);
  }
  room.Finish(stream);
  room_ = nullptr;
  buckets_[current_].used += RoundUp(size, alignment_);
  ++buckets_[current_].parcels;
  Broadcast({.kind = Signal::Kind::kParcel, .first = room.offset(), .second = size}, note);
}

void Sender::Finish() {
  CheckUnfinished();
  Broadcast({Signal::Kind::kEnd}, {});
  over_ = true;
  if (!Await(config_.timeout, [this] { return std::ranges::all_of(readers_, &Reader::done); })) {
    throw Late([](const Reader& reader) { return !reader.done; }, "has not reached the end");
  }
}

void Sender::Broadcast(const Signal& signal, std::string_view note) {
  over_ = true;
  for (const Reader& reader : readers_) {
    const auto sent = [&] {
      const Io io = reader.pipe.Send(signal, note);
      if (io == Io::kClosed) throw Left(reader);
      return io == Io::kDone;
    };
    if (!Await(config_.timeout, sent, nullptr, &reader.pipe)) {
      throw Late([&](const Reader& each) { return &each == &reader; }, "has stopped reading");
    }
  }
  over_ = false;
}

void Sender::Listen() {
  std::array<char, 256> storage{};
  for (Reader& reader : readers_) {
    for (Pipe::Received received{}; !reader.done;) {
      const Io io = reader.pipe.Receive(storage, received);
      if (io == Io::kWouldBlock) break;
      if (io == Io::kClosed) throw Left(reader);
      const Signal& signal = received.signal;
      if (signal.kind == Signal::Kind::kLetGo) reader.let_go = {signal.first, signal.second};
      reader.done = signal.kind == Signal::Kind::kDone;
    }
  }
}

bool Sender::Await(Seconds limit, const std::function<bool()>& done, const Pipe* door,
                   const Pipe* to_write) {
  for (RunningTimeout running(limit);;) {
    Listen();
    if (done()) return true;
    if (running.Spent()) return false;
    std::vector<const Pipe*> pipes;
    if (door != nullptr) pipes.push_back(door);
    for (const Reader& reader : readers_) {
      if (!reader.done) pipes.push_back(&reader.pipe);
    }
    Pipe::Await(pipes, to_write);
  }
}

Failure Sender::Left(const Reader& reader) const {
  return Failure(Code::kUnavailable, "a reader of \"", config_.name, "\" (pid ", reader.pid,
                 ") died or gave up before the end");
}

Failure Sender::Late(const std::function<bool(const Reader&)>& is_late,
                     std::string_view what) const {
  const auto late = std::ranges::find_if(readers_, is_late);
  return Failure(Code::kTimeout, "waited ", config_.timeout.count(), " s for a reader of \"",
                 config_.name, "\": pid ", (late != readers_.end() ? *late : readers_[0]).pid, " ",
                 what, ".");
}

void Sender::CheckUnfinished() const {
  if (over_) {
    throw Failure(Code::kFailedPrecondition, "the hand-off \"", config_.name, "\" is over");
  }
}

}  // namespace commpool::client
