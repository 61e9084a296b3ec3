// Times the way from one process's release to the grant of another that was waiting for the room.
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <thread>

#include "client/src/session/session.h"
#include "tests/bench/bench.h"

namespace commpool::bench {
namespace {

using Clock = std::chrono::steady_clock;  // The same in every process.

constexpr Bytes kSlabBytes = 2 << 20;  // All that the pool has.
// For the waiter's request to reach the queue.
constexpr std::chrono::milliseconds kPause(1);

class Lessee {
 public:
  Lessee(const std::string& dir, std::uint64_t id)
      : session_(std::make_shared<client::Session>(dir)),
        pool_(session_->OpenPool("host")),
        label_{.id = id, .name = "bench"} {}

  void Lease(client::Seconds timeout) {
    grant_ = session_->Lease(pool_.name, label_, {kSlabBytes}, timeout);
  }

  void Release() {
    grant_.fd = {};
    grant_.hold = {};
  }

 private:
  const std::shared_ptr<client::Session> session_;
  const client::PoolInfo pool_;
  const client::GroupLabel label_;
  client::Grant grant_;
};

struct Wait {
  Clock::time_point asked;
  Clock::time_point granted;
};

// A process that waits for the slab each time that it is told to, and gives it straight back.
class Waiter {
 public:
  explicit Waiter(const std::string& dir) {
    std::array<int, 2> ends{};
    CheckErrno(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), "cannot make sockets");
    socket_ = Fd(ends[0]);
    const Fd theirs(ends[1]);
    pid_ = CheckErrno(::fork(), "cannot fork");
    if (pid_ != 0) return;
    socket_ = Fd();
    Lessee lessee(dir, 2);
    for (char go = 0; ::recv(theirs.get(), &go, 1, 0) > 0;) {
      Wait wait{.asked = Clock::now()};
      lessee.Lease(client::Seconds(60));
      wait.granted = Clock::now();
      lessee.Release();
      ::send(theirs.get(), &wait, sizeof wait, MSG_NOSIGNAL);
    }
    ::_exit(0);
  }

  ~Waiter() {
    socket_ = Fd();
    ::waitpid(pid_, nullptr, 0);
  }

  void Start() const { ::send(socket_.get(), "g", 1, MSG_NOSIGNAL); }

  Wait Finish() const {
    Wait wait;
    Require(::recv(socket_.get(), &wait, sizeof wait, 0) > 0, "the waiter failed");
    return wait;
  }

 private:
  Fd socket_;
  pid_t pid_;
};

void Run(const Arguments& arguments) {
  const Waiter waiter(arguments[0]);  // Forked before any thread starts.
  Lessee holder(arguments[0], 1);

  AddTimed("no_wait", [&] {
    std::this_thread::sleep_for(kPause);  // So that both begin with the same cold caches.
    const double seconds = SecondsOf([&] { holder.Lease({}); });
    holder.Release();
    return seconds;
  })->Iterations(5);

  AddTimed("grant", [&] {
    for (;;) {
      holder.Lease({});
      waiter.Start();
      std::this_thread::sleep_for(kPause);
      const Clock::time_point released = Clock::now();
      holder.Release();
      const Wait wait = waiter.Finish();
      Require(wait.granted > released, "the pool has room for both: limit it to 2 MiB");
      if (wait.asked < released) return client::Seconds(wait.granted - released).count();
    }
  })->Iterations(5);
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace commpool::bench

int main(int argc, char** argv) {
  return commpool::bench::Main(argc, argv, {"DIR"}, commpool::bench::Run);
}
