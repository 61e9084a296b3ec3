#include "client/turns/ranks.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>

#include "client/turns/base.h"
#include "client/turns/gate.h"

namespace commpool::turns {
namespace {

constexpr int kMostRanks = 64;
constexpr std::size_t kMostOffered = 256;

struct flock ByteOf(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

// torchrun gives each attempt of a job a folder, with one for each rank in it.
std::string NameOfAttempt() {
  std::string path = Environment("TORCHELASTIC_ERROR_FILE");
  for (int level = 0; level < 2; ++level) path = path.substr(0, path.rfind('/'));
  const std::size_t id = path.size() > 4 ? std::hash<std::string>()(path) : ::getppid();
  return Cat("ranks-", id, "-", Number("TORCHELASTIC_RESTART_COUNT", 0));
}

}  // namespace

struct Ranks::Shared {
  struct Seat {
    std::atomic<bool> taken;
    std::atomic<std::uint64_t> rounds;
    // A rank can be one round ahead of another, but not two.
    std::array<std::array<std::byte, kMostOffered>, 2> offers;
  };
  std::atomic<bool> started;
  std::array<Seat, kMostRanks> seats;
};

Ranks::Ranks() {
  const int size = Number("LOCAL_WORLD_SIZE", 0);
  const int rank = Number("LOCAL_RANK", -1);
  if (size <= 0 || rank < 0 || rank >= size) return;
  if (const int world = Number("WORLD_SIZE", size); world != size) {
    Refuse("only ", size, " of its ", world, " ranks are on this node, and ranks on several nodes ",
           "cannot pause together. Run it without --turns.");
  }
  if (size > kMostRanks) Refuse("it has ", size, " ranks, and the most is ", kMostRanks);
  if (size == 1) return;

  const std::string path = Cat(Environment("COMMPOOL_TURNS"), "/", NameOfAttempt());
  file_ = Fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  void* mapped = MAP_FAILED;
  if (file_ && ::ftruncate(file_.get(), sizeof(Shared)) == 0)
    mapped = ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED) Refuse(ErrnoFailure(errno, "cannot map ", path).what());
  struct flock lock = ByteOf(rank);
  auto* const shared = static_cast<Shared*>(mapped);
  if (::fcntl(file_.get(), F_SETLK, &lock) != 0 || shared->seats[rank].taken.exchange(true)) {
    file_ = Fd();
    return;
  }
  shared_ = shared;
  rank_ = rank;
  size_ = size;
}

void Ranks::Start() {
  if (shared_ != nullptr) shared_->started = true;
}

bool Ranks::started() const { return shared_ == nullptr || shared_->started; }

bool Ranks::AnyHasEnded() const {
  for (int other = 0; other < size_; ++other) {
    if (other == rank_ || !shared_->seats[other].taken) continue;
    struct flock lock = ByteOf(other);
    if (::fcntl(file_.get(), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) return true;
  }
  return false;
}

bool Ranks::Exchange(const void* mine, std::size_t size, void* all) {
  if (size > kMostOffered) return false;
  if (size_ == 1) {
    std::memcpy(all, mine, size);
    return true;
  }
  const std::uint64_t round = round_++;
  std::memcpy(shared_->seats[rank_].offers[round % 2].data(), mine, size);
  shared_->seats[rank_].rounds = round + 1;
  for (int other = 0; other < size_; ++other) {
    const Shared::Seat& seat = shared_->seats[other];
    PollFor(kForEver,
            [&] { return seat.rounds > round || AnyHasEnded() || Gate::Get().abandoned(); });
    if (seat.rounds <= round) return false;
    std::memcpy(static_cast<std::byte*>(all) + other * size, seat.offers[round % 2].data(), size);
  }
  return true;
}

}  // namespace commpool::turns
