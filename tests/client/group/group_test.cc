// One rank's group on the host pool of a real daemon.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <thread>

#include "tests/client/group/workload.h"
#include "tests/support/daemon_process.h"
#include "tests/support/errors.h"

namespace commpool::testing {
namespace {

class HostGroup : public ::testing::Test {
 protected:
  DaemonProcess daemon_{{"--host-limit", "80MiB"}};
  Session session_ = Session::Connect(daemon_.dir());
  Group group_ = session_.OpenGroup({.name = "dp", .job = "trainer"});
};

TEST_F(HostGroup, BadOptionsAreRefusedByName) {
  const auto open = [&](const GroupOptions& options) {
    return [=, this] { session_.OpenGroup(options); };
  };
  const auto invalid = [](const char* text) { return FailsWith(COMMPOOL_INVALID_ARGUMENT, text); };
  EXPECT_THAT(open({}), invalid("needs a name"));
  EXPECT_THAT(open({.name = std::string(257, 'n')}), invalid("the most is 256"));
  for (const char* device : {"tpu", "cuda", "cuda:", "cuda:-1", "cuda:0x", "cuda:99999999999"}) {
    EXPECT_THAT(open({.name = "g", .device = device}), invalid(device));
  }
  EXPECT_THAT(open({.name = "g", .device = "cuda:63"}), FailsWith(COMMPOOL_NOT_FOUND, "no "));
  EXPECT_THAT(open({.name = "g", .rank = 2, .size = 2}), invalid("no rank 2"));
  EXPECT_THAT(open({.name = "g", .registration = Registration::kLocal}), invalid("host"));
  EXPECT_THAT(open({.name = "g", .size = 2, .check = true}), invalid("exchange"));
}

TEST_F(HostGroup, BadRequestsChangeNothing) {
  Workload workload(group_);
  const Calls step = {{0, kMiB}, {0, 0}};
  workload.Step(step);
  const Stats before = group_.stats();
  const auto acquire = [&](std::uint64_t size, double timeout = 0) {
    return [=, this] { std::ignore = group_.Acquire(size, nullptr, Seconds(timeout)); };
  };
  EXPECT_THAT(acquire(0), FailsWith(COMMPOOL_INVALID_ARGUMENT, "not 0"));
  EXPECT_THAT(acquire(UINT64_MAX), FailsWith(COMMPOOL_INVALID_ARGUMENT, "too large"));
  EXPECT_THAT(acquire(1, -1), FailsWith(COMMPOOL_INVALID_ARGUMENT, "timeout"));
  EXPECT_THAT(acquire(1, NAN), FailsWith(COMMPOOL_INVALID_ARGUMENT, "timeout"));
  EXPECT_THAT(acquire(81 * kMiB, 60), FailsWith(COMMPOOL_OUT_OF_MEMORY, "81.0 MiB"));
  EXPECT_THAT([&] { group_.Reserve(0); }, FailsWith(COMMPOOL_INVALID_ARGUMENT, "not 0"));
  EXPECT_THAT([&] { group_.Reserve(81 * kMiB); }, FailsWith(COMMPOOL_OUT_OF_MEMORY, "81.0 MiB"));
  EXPECT_EQ(daemon_.LeasedBytes(), kMiB);
  workload.Step(step);
  EXPECT_EQ(group_.stats().planned_acquires, before.planned_acquires + 1);
  EXPECT_EQ(group_.stats().departures, 0);
}

TEST_F(HostGroup, AFullPoolNamesItsHolder) {
  const Buffer held = group_.Acquire(60 * kMiB);
  Group other = session_.OpenGroup({.name = "other"});
  const auto acquire = [&] { std::ignore = other.Acquire(30 * kMiB); };
  EXPECT_THAT(acquire, FailsWith(COMMPOOL_OUT_OF_MEMORY, "trainer"));
  EXPECT_THAT(acquire, FailsWith(COMMPOOL_OUT_OF_MEMORY, Cat("pid ", ::getpid())));
  EXPECT_THAT([&] { std::ignore = other.Acquire(30 * kMiB, nullptr, Seconds(0.05)); },
              FailsWith(COMMPOOL_TIMEOUT, "trainer"));
  EXPECT_EQ(daemon_.LeasedBytes(), 60 * kMiB);
}

TEST_F(HostGroup, AWaiterGetsTheRoomThatAnotherGroupOfItsSessionGivesBack) {
  Buffer held = group_.Acquire(60 * kMiB);
  Group other = session_.OpenGroup({.name = "other"});
  auto waiter = std::async(std::launch::async,
                           [&] { return other.Acquire(70 * kMiB, nullptr, Seconds(60)); });
  EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  held.Release();
  group_.Trim();
  EXPECT_EQ(waiter.get().size(), 70 * kMiB);
}

TEST_F(HostGroup, ItsOwnEmptySlabsGiveWayEvenWhenPlanned) {
  Workload workload(group_);
  workload.Run({{0, 60 * kMiB}, {0, 0}});
  workload.Step({{0, 70 * kMiB}, {0, 0}});
  workload.Step({{0, 75 * kMiB}, {0, 0}});
  EXPECT_EQ(daemon_.LeasedBytes(), 75 * kMiB);
}

TEST_F(HostGroup, ClosingTakesEffectForASlabWhenItsLastBufferGoes) {
  Buffer kept = group_.Acquire(kMiB);
  group_.Acquire(2 * kMiB).Release();
  group_.Close();
  group_.Close();
  EXPECT_EQ(daemon_.LeasedBytes(), kMiB);
  EXPECT_THAT([&] { std::ignore = group_.Acquire(1); },
              FailsWith(COMMPOOL_FAILED_PRECONDITION, "dp is closed"));
  std::memset(kept.data(), 1, kMiB);
  kept.Release();
  EXPECT_EQ(daemon_.LeasedBytes(), 0);
}

TEST_F(HostGroup, PoisonFillsAReleasedBufferWithNan) {
  Group poisoned = session_.OpenGroup({.name = "p", .poison = true});
  Buffer buffer = poisoned.Acquire(sizeof(float));
  auto* value = static_cast<float*>(buffer.data());
  *value = 1;
  buffer.Release();
  EXPECT_TRUE(std::isnan(*value));
}

TEST_F(HostGroup, EqualCallsGiveEqualOffsetsWhateverTheAddressesAndTiming) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    Group dry = Group::DryRun(::getpagesize());
    Group real = session_.OpenGroup({.name = "real"});
    std::mt19937 random(seed);
    Buffer noise;
    const auto disturb = [&] {
      noise = group_.Acquire(1 + random() % kMiB);
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    };
    EXPECT_EQ(RunIrregularly(real, seed, 40, disturb), RunIrregularly(dry, seed, 40)) << seed;
  }
}

TEST_F(HostGroup, ThreadsNeverSeeEachOthersBytes) {
  const auto work = [&](unsigned char id) {
    std::mt19937 random(id);
    for (int i = 0; i < 500; ++i) {
      const Buffer buffer = group_.Acquire(1 + random() % (64 * kKiB));
      const std::span bytes(static_cast<unsigned char*>(buffer.data()), buffer.size());
      std::ranges::fill(bytes, id);
      if (random() % 50 == 0) group_.MarkStep();
      if (random() % 100 == 0) group_.Trim();
      std::this_thread::yield();
      ASSERT_EQ(std::ranges::count(bytes, id), bytes.size());
    }
  };
  {
    std::vector<std::jthread> threads;
    for (unsigned char id = 1; id <= 4; ++id) threads.emplace_back(work, id);
  }
  EXPECT_EQ(group_.stats().acquires, 2000);
  EXPECT_EQ(daemon_.LeasedBytes(), group_.stats().reserved_bytes);
}

}  // namespace
}  // namespace commpool::testing
