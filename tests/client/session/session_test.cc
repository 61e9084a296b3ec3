// Connecting, and what a session survives.
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "common/packet_socket.h"
#include "common/paths.h"
#include "tests/client/group/workload.h"
#include "tests/support/daemon_process.h"
#include "tests/support/errors.h"
#include "tests/support/wait.h"

extern "C" commpool_status OpenFromC(commpool_session* session, size_t struct_size,
                                     int registration);

namespace commpool::testing {
namespace {

// Listens where a daemon would, and answers the first packet with `reply`.
class Impostor : public TempDir {
 public:
  explicit Impostor(std::string reply) {
    std::filesystem::create_directory(path() / "public");
    const sockaddr_un address = SocketAddress(ClientSocketPath(path()));
    CheckErrno(::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address));
    CheckErrno(::listen(socket_.get(), 1));
    thread_ = std::jthread([this, reply = std::move(reply)] {
      const auto await = [](const Fd& fd) {
        pollfd readable{.fd = fd.get(), .events = POLLIN};
        ::poll(&readable, 1, 30'000);
      };
      await(socket_);
      const Fd client(::accept(socket_.get(), nullptr, nullptr));
      await(client);
      std::array<char, 64> storage{};
      Packet hello;
      ReceivePacket(client.get(), storage, hello);
      SendPacket(client.get(), reply);
    });
  }

 private:
  Fd socket_ = NewPacketSocket();
  std::jthread thread_;
};

TEST(Connect, NamesTheSocketOfAMissingDaemon) {
  const TempDir dir;
  EXPECT_THAT([&] { Session::Connect(dir.path()); },
              FailsWith(COMMPOOL_UNAVAILABLE, dir.path() / "public/client.sock"));
}

TEST(Connect, RefusesAPathThatIsTooLongForASocket) {
  EXPECT_THAT([] { Session::Connect("/tmp/" + std::string(120, 'x')); },
              FailsWith(COMMPOOL_INVALID_ARGUMENT, "too long"));
}

TEST(Connect, SaysWhenTheListenerIsNoDaemon) {
  const Impostor stranger("\xff\xff\xff");
  EXPECT_THAT([&] { Session::Connect(stranger.path()); },
              FailsWith(COMMPOOL_UNAVAILABLE, "does not speak"));
}

TEST(CInterface, RefusesNullsAndTakesTheStructsOfAnOlderHeader) {
  const DaemonProcess daemon;
  commpool_session* session = nullptr;
  ASSERT_EQ(commpool_connect(daemon.dir().c_str(), &session), COMMPOOL_OK);
  EXPECT_EQ(OpenFromC(session, sizeof(commpool_group_options), 0), COMMPOOL_OK);
  // A field past `struct_size` is not read.
  EXPECT_EQ(OpenFromC(session, offsetof(commpool_group_options, device), 99), COMMPOOL_OK);
  EXPECT_EQ(OpenFromC(session, sizeof(commpool_group_options), 99), COMMPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(OpenFromC(session, 0, 0), COMMPOOL_INVALID_ARGUMENT);
  EXPECT_STREQ(commpool_last_error(), "options->struct_size is not set");
  EXPECT_EQ(commpool_group_mark_step(nullptr), COMMPOOL_INVALID_ARGUMENT);
  EXPECT_EQ(commpool_connect(daemon.dir().c_str(), nullptr), COMMPOOL_INVALID_ARGUMENT);
  commpool_session_destroy(session);
}

TEST(SessionLife, HandlesMayBeFreedInAnyOrder) {
  const DaemonProcess daemon;
  Buffer buffer = Session::Connect(daemon.dir()).OpenGroup({.name = "g"}).Acquire(kMiB);
  std::memset(buffer.data(), 1, kMiB);
  EXPECT_EQ(daemon.LeasedBytes(), kMiB);
  buffer.Release();
  EXPECT_EQ(daemon.LeasedBytes(), 0);
}

TEST(SessionLife, HeartbeatsOutliveALeaseThatNobodyRenews) {
  const DaemonProcess daemon({"--lease-ttl", "1s"});
  Group group = Session::Connect(daemon.dir()).OpenGroup({.name = "beating"});
  const Buffer buffer = group.Acquire(kMiB);
  ASSERT_TRUE(WaitUntilOtherThreadsSleep());
  const pid_t stopped = ::fork();
  if (stopped == 0) {
    Group other = Session::Connect(daemon.dir()).OpenGroup({.name = "stopped"});
    const Buffer held = other.Acquire(kMiB);
    ::raise(SIGSTOP);
    ::_exit(0);
  }
  EXPECT_TRUE(WaitUntil([&] {
    const auto leases = daemon.Leases();
    return leases.size() == 2 && leases[1].state == "LEASE_STATE_EXPIRED";
  }));
  EXPECT_EQ(daemon.Leases()[0].state, "LEASE_STATE_ACTIVE");
  EXPECT_EQ(group.stats().daemon_calls, 1);
  ::kill(stopped, SIGKILL);
  ::waitpid(stopped, nullptr, 0);
}

TEST(SessionLife, SteadyStepsSurviveTheDaemonsDeath) {
  DaemonProcess daemon;
  Group group = Session::Connect(daemon.dir()).OpenGroup({.name = "g"});
  Workload workload(group);
  const Calls step = {{0, kMiB}, {1, 2 * kMiB}, {0, 0}, {1, 0}};
  workload.Step(step);
  daemon.Kill();
  for (int i = 0; i < 300; ++i) workload.Step(step);
  EXPECT_THAT([&] { std::ignore = group.Acquire(64 * kMiB, nullptr, Seconds(0.1)); },
              FailsWith(COMMPOOL_UNAVAILABLE, "to come back"));
  // A request that could not be served has not cost the group its plan.
  workload.Step(step);
  workload.Step(step);
  EXPECT_EQ(group.stats().reserved_bytes, 3 * kMiB);
  group.Close();
}

TEST(SessionLife, AForkedChildHasNoSlabAndCannotReleaseOne) {
  const DaemonProcess daemon;
  Session session = Session::Connect(daemon.dir());
  Group group = session.OpenGroup({.name = "g", .poison = true});
  Buffer buffer = group.Acquire(kMiB);
  std::memset(buffer.data(), 7, kMiB);
  ASSERT_TRUE(WaitUntilOtherThreadsSleep());
  const pid_t child = ::fork();
  if (child == 0) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) EXPECT_EQ(line.find("memfd:"), line.npos);
    EXPECT_THAT([&] { group.MarkStep(); }, FailsWith(COMMPOOL_FAILED_PRECONDITION, "forked"));
    EXPECT_THAT([&] { session.OpenGroup({.name = "h"}); },
                FailsWith(COMMPOOL_FAILED_PRECONDITION, "forked"));
    buffer.Release();
    group.Close();
    {
      const Session dropped = std::move(session);
    }
    ::_exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(static_cast<char*>(buffer.data())[kMiB - 1], 7);
  const Buffer second = group.Acquire(2 * kMiB);
  EXPECT_EQ(daemon.LeasedBytes(), 3 * kMiB);
}

}  // namespace
}  // namespace commpool::testing
