// Times calls to the daemon, beside the least that a call with an fd can cost.
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <cstring>

#include "client/src/session/session.h"
#include "commpool/commpool.hpp"
#include "tests/bench/bench.h"

namespace commpool::bench {
namespace {

constexpr Bytes kSlabBytes = 2 << 20;

// A process that answers each packet with one that carries an fd. Both sides block in the kernel
// and parse nothing, and none of commpool's code is in between.
class Echo {
 public:
  Echo() {
    std::array<int, 2> ends{};
    CheckErrno(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), "cannot make sockets");
    socket_ = Fd(ends[0]);
    const Fd theirs(ends[1]);
    pid_ = CheckErrno(::fork(), "cannot fork");
    if (pid_ != 0) return;
    socket_ = Fd();
    Serve(theirs.get());
    ::_exit(0);
  }

  ~Echo() {
    socket_ = Fd();
    ::waitpid(pid_, nullptr, 0);
  }

  Fd Call() const {
    Message message;
    ::send(socket_.get(), message.payload.data(), message.payload.size(), MSG_NOSIGNAL);
    Require(::recvmsg(socket_.get(), &message.header, 0) > 0 && message.header.msg_controllen > 0,
            "no fd came back");
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof fd);
    return Fd(fd);
  }

 private:
  struct Message {
    std::array<char, 32> payload{};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    iovec part{payload.data(), payload.size()};
    msghdr header{.msg_iov = &part,
                  .msg_iovlen = 1,
                  .msg_control = control.data(),
                  .msg_controllen = control.size()};
  };

  static void Serve(int socket) {
    const int fd = ::memfd_create("echo", 0);
    Message message;
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    *rights = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    while (::recv(socket, message.payload.data(), message.payload.size(), 0) > 0) {
      if (::sendmsg(socket, &message.header, MSG_NOSIGNAL) < 0) return;
    }
  }

  Fd socket_;
  pid_t pid_;
};

// A session that holds `others` leases of one page, and takes one slab again and again.
class Lessee {
 public:
  struct Times {
    double lease;
    double release;
  };

  Lessee(const std::string& dir, int others)
      : session_(std::make_shared<client::Session>(dir)), pool_(session_->OpenPool("host")) {
    for (int i = 0; i < others; ++i) others_.push_back(Lease(pool_.granularity).hold);
    Cycle();
  }

  Times Cycle() {
    client::Grant grant;
    const double lease = SecondsOf([&] { grant = Lease(kSlabBytes); });
    struct stat file{};
    CheckErrno(::fstat(grant.fd->get(), &file), "the grant has no fd");
    if (inode_ == 0) inode_ = file.st_ino;
    Require(file.st_ino == inode_, "the slab was not kept warm");
    grant.fd = {};
    return {lease, SecondsOf([&] { grant.hold = {}; })};
  }

 private:
  client::Grant Lease(Bytes size) { return session_->Lease(pool_.name, label_, {size}, {}); }

  const std::shared_ptr<client::Session> session_;
  const client::PoolInfo pool_;
  const client::GroupLabel label_{.id = 1, .name = "bench"};
  std::vector<client::Hold> others_;
  ino_t inode_ = 0;
};

void Run(const Arguments& arguments) {
  const Echo echo;  // Forked before any thread starts.
  AddTimed("round_trip", [&] {
    Fd fd;
    return SecondsOf([&] { fd = echo.Call(); });
  });

  Lessee alone(arguments[0], 0);
  AddTimed("lease", [&] { return alone.Cycle().lease; });
  AddTimed("release", [&] { return alone.Cycle().release; });

  Lessee among_few(arguments[1], 1000);
  Lessee among_many(arguments[2], 10000);
  AddTimed("among_1000", [&] { return among_few.Cycle().lease; });
  AddTimed("among_10000", [&] { return among_many.Cycle().lease; });

  Group group = Session::Connect(arguments[3]).OpenGroup({.name = "bench"});
  AddTimed("mapped", [&] {
    return SecondsOf([&] {
      group.Acquire(kSlabBytes).Release();
      group.Trim();
    });
  });
  benchmark::RunSpecifiedBenchmarks();
  const Stats stats = group.stats();
  Require(stats.daemon_calls >= 2 * stats.acquires, "trim did not give the slab back");
}

}  // namespace
}  // namespace commpool::bench

// Four daemons, so that no benchmark sees another's leases or warm slabs.
int main(int argc, char** argv) {
  return commpool::bench::Main(argc, argv, {"DIR", "DIR", "DIR", "DIR"}, commpool::bench::Run);
}
