// The library and the daemon from many threads at once, for ThreadSanitizer to watch.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <thread>

#include "commpool/commpool.hpp"
#include "tests/contract/backend.h"
#include "tests/sim/control.h"
#include "tests/support/wait.h"
#include "tests/threads/daemon_thread.h"

namespace commpool::testing {
namespace {

constexpr std::uint64_t kMiB = 1 << 20;
constexpr std::uint64_t kSmall = 4096;
constexpr Seconds kLong(120);

// Runs `work(0)` to `work(count - 1)`, each on a thread of its own.
void InParallel(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&work, i] { EXPECT_NO_THROW(work(i)) << "thread " << i; });
  }
}

// Calls `work` again and again for as long as the result lives.
[[nodiscard]] std::jthread Meanwhile(std::function<void()> work) {
  return std::jthread([work = std::move(work)](const std::stop_token& stop) {
    do {
      EXPECT_NO_THROW(work());
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    } while (!stop.stop_requested());
  });
}

// Relaxed, so that counting orders no threads and hides no race.
class Counter {
 public:
  void Add() { count_.fetch_add(1, std::memory_order_relaxed); }
  int get() const { return count_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int> count_{0};
};

class Threads : public ::testing::Test {
 protected:
  // The TTL is short so that heartbeats are many.
  explicit Threads(daemon::Duration lease_ttl = std::chrono::milliseconds(200))
      : daemon_(lease_ttl) {}

  void TearDown() override {
    EXPECT_TRUE(WaitUntil([this] { return Leases() == 0; })) << Leases() << " leases are left";
    if (OnSim()) {
      EXPECT_EQ(sim::TakeViolations(), "");
    }
  }

  std::size_t Leases() {
    std::size_t count = 0;
    daemon_.OnLoop([&](daemon::Engine& engine) { count = engine.ledger().leases().size(); });
    return count;
  }

  Group OpenGroup(Session& session) const {
    return session.OpenGroup(
        {.name = "dp", .device = device_, .registration = Registration::kNone});
  }

  static void UseBuffer(Group& group, const Device& device, std::uint64_t size, int pattern) {
    const Buffer buffer = group.Acquire(size, device.stream_handle(), kLong);
    device.Fill(buffer, pattern);
    EXPECT_TRUE(device.Holds(buffer, pattern));
  }

  void Send(Session& session, const std::string& name, int readers, int parcels) const {
    const Device device(0);
    Sender sender = session.Send(name, {device_, readers, 2 * kSmall, kLong});
    for (int i = 0; i < parcels; ++i) {
      Buffer room = sender.Next(sender.bucket_bytes(), device.stream_handle());
      device.Fill(room, i);
      sender.Post(std::move(room), kSmall, Cat(i));
    }
    sender.Finish();
  }

  // Each parcel is read and released on another thread, while this one waits for the next.
  void Receive(Session& session, const std::string& name, int parcels) const {
    const Device device(0);
    Receiver receiver = session.Receive(name, device_, kLong);
    std::jthread reader;
    int count = 0;
    while (std::optional<Parcel> parcel = receiver.Next(device.stream_handle())) {
      EXPECT_EQ(parcel->note, Cat(count));
      reader = std::jthread([&device, buffer = std::move(parcel->buffer), count]() mutable {
        EXPECT_TRUE(device.Holds(buffer, count));
        buffer.Release();
      });
      ++count;
    }
    EXPECT_EQ(count, parcels);
  }

  DaemonThread daemon_;
  const std::string device_ = OnGpu() ? "cuda:0" : "cpu";
  Session session_ = Session::Connect(daemon_.dir());
};

TEST_F(Threads, ShareOneGroupWhileItIsSteppedTrimmedAndAsked) {
  // The group remembers their streams, so they outlive it.
  const std::array<Device, 4> devices = {Device(0), Device(0), Device(0), Device(0)};
  Group group = OpenGroup(session_);
  const std::jthread asker = Meanwhile([&] {
    EXPECT_LE(group.stats().reserved_bytes, DaemonThread::kLimit);
    group.plan();
  });
  const std::jthread stepper = Meanwhile([&] {
    group.MarkStep();
    group.Trim();
  });
  InParallel(4, [&](int thread) {
    for (int i = 0; i < 300; ++i) {
      UseBuffer(group, devices[thread], kSmall << (i % 3), thread + 4 * i);
    }
  });
}

TEST_F(Threads, ReleaseBuffersThatOthersAcquiredWhileTheGroupCloses) {
  for (int round = 0; round < 20; ++round) {
    Group group = OpenGroup(session_);
    std::vector<Buffer> buffers(32);
    InParallel(4, [&](int thread) {
      for (int i = thread; i < 32; i += 4) buffers[i] = group.Acquire(kSmall, nullptr, kLong);
    });
    InParallel(5, [&](int thread) {
      if (thread == 2) return static_cast<void>(Group(std::move(group)));
      for (int i = 0; i < 8; ++i) buffers[8 * (thread - (thread > 2)) + i].Release();
    });
  }
}

TEST_F(Threads, TakeTurnsWithClaimsAndGroupsInAFullPool) {
  constexpr std::uint64_t kMost = DaemonThread::kLimit / 2 + 2 * kMiB;
  Counter inside;
  Counter left;
  InParallel(6, [&](int thread) {
    Session own = Session::Connect(daemon_.dir());
    Session& session = thread % 2 == 0 ? session_ : own;
    for (int i = 0; i < 10; ++i) {
      Group group = OpenGroup(session);
      Claim claim;
      Buffer buffer;
      if (thread < 4) {
        claim = session.Claim(kMost, device_, kLong);
      } else {
        buffer = group.Acquire(kMost, nullptr, kLong);
      }
      inside.Add();
      EXPECT_EQ(inside.get(), left.get() + 1);
      left.Add();
      buffer.Release();
      if (claim) continue;
      group.Suspend();
      group.Resume(kLong);
    }
  });
}

TEST_F(Threads, TakeTurnsWithRegionsWhileOthersAskAboutThem) {
  constexpr std::uint64_t kShare = DaemonThread::kLimit / 4;
  InParallel(3, [&](int thread) {
    const Device device(0);
    Session own = Session::Connect(daemon_.dir());
    Session& session = thread == 0 ? own : session_;
    Region region = session.OpenRegion({.name = "state", .device = device_});
    const Buffer buffer = region.Allocate(kSmall, nullptr, kLong);
    device.Fill(buffer, thread);
    Turn turn = session.OpenTurn({.regions = {&region}, .extra = 2 * kShare, .device = device_});
    const std::jthread asker = Meanwhile([&] {
      EXPECT_LE(region.stats().resident_bytes, kShare);
      turn.wanted();
    });
    for (int i = 0; i < 10; ++i) {
      turn.Release(kLong);
      turn.Take(kLong);
      EXPECT_TRUE(device.Holds(buffer, thread));
    }
  });
}

TEST_F(Threads, OpenBuffersAsOthersPublishAndUnlinkThem) {
  Session other = Session::Connect(daemon_.dir());
  for (int round = 0; round < 25; ++round) {
    const std::string name = Cat("weights/", round);
    Counter opened;
    InParallel(5, [&](int thread) {
      const Device device(0);
      if (thread == 4) {
        Buffer out = session_.Create(name, kSmall, device_, kLong, kLong);
        device.Fill(out, round);
        out.Publish(device.stream_handle());
        out.Release();
        ASSERT_TRUE(WaitUntil([&] { return opened.get() == 4; }, kLong));
        return other.Unlink(name, device_);
      }
      const Buffer in = (thread % 2 == 0 ? session_ : other).Open(name, device_, kLong);
      opened.Add();
      EXPECT_TRUE(device.Holds(in, round));
    });
  }
}

TEST_F(Threads, HandParcelsToSeveralReadersAtOnce) {
  Session other = Session::Connect(daemon_.dir());
  InParallel(6, [&](int thread) {
    const std::string name = Cat("policy/", thread / 3);
    if (thread % 3 == 0) return Send(session_, name, /*readers=*/2, /*parcels=*/40);
    Receive(thread % 3 == 1 ? session_ : other, name, /*parcels=*/40);
  });
}

TEST_F(Threads, HearOfRevocationsFromHeartbeats) {
  const std::jthread revoker = Meanwhile([this] {
    daemon_.OnLoop([](daemon::Engine& engine) {
      engine.Apply([](daemon::Ledger& ledger) {
        for (const auto& [id, lease] : std::map(ledger.leases())) ledger.Revoke(id);
      });
    });
  });
  InParallel(4, [&](int /*thread*/) {
    for (int i = 0; i < 5; ++i) {
      const Claim claim = session_.Claim(kMiB, device_, kLong);
      Group group = OpenGroup(session_);
      const Buffer buffer = group.Acquire(kSmall, nullptr, kLong);
      EXPECT_TRUE(WaitUntil([&] { return claim.revoked() && buffer.revoked(); }, kLong));
    }
  });
}

TEST_F(Threads, AllGetTheirSlabsOnceABlockedDriverComesBack) {
  constexpr int kAskers = 8;  // More than the daemon has threads for at first.
  daemon_.BlockDevices(true);
  InParallel(kAskers + 1, [&](int thread) {
    if (thread == kAskers) {
      EXPECT_TRUE(WaitUntil([&] { return daemon_.blocked_calls() == kAskers; }));
      return daemon_.BlockDevices(false);
    }
    const Device device(0);
    Group group = OpenGroup(session_);
    UseBuffer(group, device, kSmall, thread);
  });
}

// A call that takes no timeout waits one TTL for the daemon to come back.
class PatientThreads : public Threads {
 protected:
  PatientThreads() : Threads(std::chrono::seconds(30)) {}
};

TEST_F(PatientThreads, CarryOnWhileTheDaemonRestartsAgainAndAgain) {
  constexpr int kWorkers = 5;
  const Device keeper(0);
  Buffer kept = session_.Create("kept", kSmall, device_, kLong, kLong);
  keeper.Fill(kept, 7);
  kept.Publish(keeper.stream_handle());

  std::array<Counter, kWorkers> rounds;
  Counter finished;
  InParallel(kWorkers + 1, [&](int thread) {
    if (thread == kWorkers) {
      for (int i = 0; i < 8; ++i) {
        for (const Counter& done : rounds) {
          const int before = done.get();
          EXPECT_TRUE(WaitUntil([&] { return done.get() > before || HasFailure(); }, kLong));
        }
        daemon_.Restart();
      }
      return finished.Add();
    }
    const Device device(0);
    for (int i = 0; finished.get() == 0; ++i, rounds[thread].Add()) {
      if (thread < 2) {
        Group group = OpenGroup(session_);
        UseBuffer(group, device, kSmall, i);
      } else if (thread == 2) {
        EXPECT_TRUE(session_.Claim(kMiB, device_, kLong));
      } else if (thread == 3) {
        EXPECT_TRUE(device.Holds(session_.Open("kept", device_, kLong), 7));
      } else {
        const std::string name = Cat("policy/", i);
        InParallel(2, [&](int side) {
          side == 0 ? Send(session_, name, /*readers=*/1, 3) : Receive(session_, name, 3);
        });
      }
    }
  });
  EXPECT_TRUE(keeper.Holds(session_.Open("kept", device_, kLong), 7));
  session_.Unlink("kept", device_);
}

}  // namespace
}  // namespace commpool::testing
