// Taking turns with a pool: suspend, resume, claims, and waiting as a whole group.
#include <array>
#include <future>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

using ::testing::HasSubstr;

class Turns : public EachRegistration {
 protected:
  void SetUp() override { StartDaemon({"--host-limit", "80MiB", "--gpu-limit", "80MiB"}); }

  // Returns the offset of the second buffer.
  static std::uint64_t Step(Trainer& trainer, Group& group, std::uint64_t mebibytes = 30) {
    std::uint64_t offset = 0;
    {
      const Buffer first = trainer.Acquire(group, mebibytes * kMiB);
      const Buffer second = trainer.Acquire(group, mebibytes * kMiB);
      offset = second.offset();
    }
    group.MarkStep();
    return offset;
  }

  bool SomeoneWaits() {
    return WaitUntil([&] {
      return daemon().Ctl({"waiters", "--json"}).find("explanation") != std::string::npos;
    });
  }
};

TEST_P(Turns, AGroupThatGaveBack60Of80CanTake70) {
  Group group = trainer().Open(GetParam());
  trainer().Acquire(group, 60 * kMiB).Release();
  const Buffer larger = trainer().Acquire(group, 70 * kMiB);
  EXPECT_EQ(daemon().LeasedBytes(), 70 * kMiB);
}

TEST_P(Turns, AnotherProcessCanTake70Of80OnceAGroupWith60HasSuspended) {
  InTwoRanks([&](Trainer& trainer) {
    // Two jobs of one rank each, in the first rank's pool.
    const std::string device = OnGpu() ? "cuda:0" : "cpu";
    Group group = trainer.session().OpenGroup({.name = "turns", .device = device});
    if (trainer.index() == 0) {
      group.Acquire(60 * kMiB).Release();
      trainer.rank().Barrier();
      ASSERT_TRUE(SomeoneWaits());
      group.Suspend();
      group.Resume(kLong);
      EXPECT_EQ(group.stats().reserved_bytes, 60 * kMiB);
    } else {
      trainer.rank().Barrier();
      EXPECT_EQ(group.Acquire(70 * kMiB, nullptr, kLong).size(), 70 * kMiB);
    }
  });
}

TEST_P(Turns, ResumeKeepsThePlanAndRegistersAgain) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    Step(trainer, group, 10);
    const std::uint64_t offset = Step(trainer, group, 10);
    const Stats before = group.stats();

    group.Suspend();
    group.Suspend();
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), 0);
    EXPECT_EQ(group.stats().suspended_bytes, 20 * kMiB);
    EXPECT_THAT([&] { Step(trainer, group); },
                FailsWith(COMMPOOL_FAILED_PRECONDITION, "suspended"));
    trainer.rank().Barrier();

    group.Resume(kLong);
    group.Resume(kLong);
    const Stats resumed = group.stats();
    EXPECT_EQ(resumed.registered_bytes, before.registered_bytes);
    EXPECT_EQ(resumed.registrations, 2 * before.registrations);
    EXPECT_EQ(Step(trainer, group, 10), offset);
    EXPECT_EQ(group.stats().plans, 1);
    EXPECT_EQ(group.stats().planned_acquires, before.planned_acquires + 2);
    EXPECT_EQ(group.stats().daemon_calls, resumed.daemon_calls);
    group.Close();
  });
}

TEST_P(Turns, ResumeTakesBackReservedAndLooseSlabsAlike) {
  Group group = trainer().Open(GetParam());
  trainer().Connect(group);
  group.Reserve(4 * kMiB);
  group.Reserve(6 * kMiB);
  trainer().Acquire(group, 20 * kMiB).Release();
  group.Suspend();
  group.Resume();
  const Stats resumed = group.stats();
  EXPECT_EQ(resumed.reserved_bytes, 30 * kMiB);
  EXPECT_EQ(daemon().LeasedBytes(), 30 * kMiB);
  EXPECT_EQ(resumed.registered_bytes, OnGpu() ? 10 * kMiB : 0);
  {
    const std::array buffers{trainer().Acquire(group, 4 * kMiB), trainer().Acquire(group, 6 * kMiB),
                             trainer().Acquire(group, 20 * kMiB)};
  }
  EXPECT_EQ(group.stats().daemon_calls, resumed.daemon_calls);
  group.Close();
}

TEST_P(Turns, ALiveBufferOnOneRankIsNamedAndSuspendsNone) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    group.Reserve(2 * kMiB);
    Buffer buffer = trainer.Acquire(group, 12345);
    if (trainer.index() == 0) buffer.Release();
    const char* words = trainer.index() == 0 ? "rank 1" : "buffer 1 of 12345 bytes";
    EXPECT_THAT([&] { group.Suspend(); }, FailsWith(COMMPOOL_FAILED_PRECONDITION, words));
    EXPECT_EQ(group.stats().reserved_bytes, 2 * kMiB);
    buffer.Release();
    group.Suspend();
    EXPECT_EQ(group.stats().reserved_bytes, 0);
  });
}

TEST_P(Turns, AResumeThatFindsNoRoomOnOneRankLeavesAllSuspended) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    Step(trainer, group, 10);
    group.Suspend();
    trainer.rank().Barrier();
    Claim engine;
    if (trainer.index() == 1) {
      engine = trainer.session().Claim(70 * kMiB, trainer.device().name(), kLong, "rollout");
    }
    EXPECT_THAT([&] { group.Resume(); }, FailsWith(COMMPOOL_OUT_OF_MEMORY));
    EXPECT_THAT([&] { group.Resume(Seconds(2)); }, FailsWith(COMMPOOL_TIMEOUT, "job rollout"));
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), 70 * kMiB);
    EXPECT_EQ(group.stats().suspended_bytes, 20 * kMiB);
    trainer.rank().Barrier();
    engine.Release();
    group.Resume(kLong);
    Step(trainer, group, 10);
    EXPECT_EQ(group.stats().plans, 1);
    group.Close();
  });
}

TEST_P(Turns, ResumeRegistersWithCommunicatorsThatWereMadeAgain) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    NcclCommunicator* old = trainer.Connect(group);
    Step(trainer, group, 10);
    group.Suspend();
    if (old != nullptr) old->Destroy();

    group.Rebind(trainer.rank().NewExchange());
    trainer.Connect(group);
    group.Resume(kLong);
    EXPECT_EQ(group.stats().communicators, OnGpu() ? 1 : 0);
    EXPECT_EQ(group.stats().registered_bytes, OnGpu() ? 20 * kMiB : 0);
    Step(trainer, group, 10);
    EXPECT_EQ(group.stats().plans, 1);
    group.Close();
  });
}

TEST_P(Turns, AWaitingGroupHoldsNothingUntilEveryRankHasRoom) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    std::future<void> engine;
    if (trainer.index() == 1) {
      engine = std::async(
          std::launch::async,
          [&, claim = trainer.session().Claim(50 * kMiB, trainer.device().name())]() mutable {
            EXPECT_TRUE(WaitUntil([&] {
              return daemon().Ctl({"waiters", "--json"}).find("WAIT_REASON_ROOM") !=
                     std::string::npos;
            }));
            EXPECT_EQ(daemon().LeasedBytes(), 50 * kMiB);
            claim.Release();
          });
    }
    group.Reserve(40 * kMiB, kLong);
    EXPECT_EQ(daemon().LeasedBytes(), 80 * kMiB);
    trainer.rank().Barrier();
    group.Close();
  });
}

TEST_P(Turns, AGroupsClaimComesWithItsSlabsOnEveryRankOrOnNone) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    Step(trainer, group, 10);
    const Stats before = group.stats();
    group.Suspend();
    trainer.rank().Barrier();
    Claim engine;
    if (trainer.index() == 1) {  // Beside this, the claims alone would fit, and so would the slabs.
      engine = trainer.session().Claim((OnGpu() ? 56 : 30) * kMiB, trainer.device().name(), kLong,
                                       "rollout");
    }
    trainer.rank().Barrier();
    const std::uint64_t size = (trainer.index() + 1) * 4 * kMiB - 1;
    EXPECT_THAT([&] { std::ignore = group.Claim(size); }, FailsWith(COMMPOOL_OUT_OF_MEMORY));
    EXPECT_THAT([&] { std::ignore = group.Claim(size, Seconds(2)); },
                FailsWith(COMMPOOL_TIMEOUT, "job rollout"));
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), (OnGpu() ? 56 : 30) * kMiB);
    EXPECT_EQ(group.stats().suspended_bytes, 20 * kMiB);
    trainer.rank().Barrier();

    engine.Release();
    Claim claim = group.Claim(size, kLong);
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), (2 * 20 + 4 + 8) * kMiB);
    EXPECT_EQ(group.stats().registered_bytes, before.registered_bytes);
    Step(trainer, group, 10);
    EXPECT_EQ(group.stats().plans, 1);
    trainer.rank().Barrier();
    group.Close();
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), (4 + 8) * kMiB);
    trainer.rank().Barrier();
    claim.Release();
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), 0);
  });
}

INSTANTIATE_TEST_SUITE_P(, Turns, ::testing::ValuesIn(EachRegistration::Modes()),
                         EachRegistration::Name);

using Claims = Contract;

TEST_F(Claims, HoldRoomWithoutASlabAndPushIdleSlabsOut) {
  StartDaemon({"--host-limit", "80MiB", "--gpu-limit", "80MiB"});
  const std::string& device = trainer().device().name();
  Group group = trainer().Open(Registration::kNone);
  trainer().Acquire(group, 60 * kMiB).Release();
  group.Trim();

  Claim claim = trainer().session().Claim(70 * kMiB, device, {}, "rollout");
  EXPECT_EQ(daemon().LeasedBytes(), 70 * kMiB);
  EXPECT_THAT(daemon().Ctl({"status", "--json"}), ::testing::Not(HasSubstr("62914560")));
  EXPECT_THAT([&] { std::ignore = trainer().Acquire(group, 20 * kMiB); },
              FailsWith(COMMPOOL_OUT_OF_MEMORY, "job rollout"));
  claim.Release();
  claim.Release();
  EXPECT_EQ(trainer().Acquire(group, 20 * kMiB).size(), 20 * kMiB);
}

}  // namespace
}  // namespace commpool::testing
