// Two processes that agree, disagree, fall short or die.
#include <algorithm>
#include <array>
#include <csignal>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

class Ranks : public EachRegistration {};

TEST_P(Ranks, ThatMakeTheSameCallsGetTheSameOffsets) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    for (int step = 0; step < 2; ++step) {
      std::array<Buffer, 3> live;
      std::array<std::uint64_t, 12> offsets{};
      for (std::size_t i = 0; i < offsets.size(); ++i) {
        Buffer& buffer = live[i % live.size()];
        buffer = trainer.Acquire(group, 1000 + i * 7919 % 5 * 30'000);
        offsets[i] = buffer.offset();
      }
      EXPECT_THAT(trainer.rank().Gather(offsets), ::testing::Each(offsets));
      live = {};
      group.MarkStep();
    }
    group.Close();
  });
}

TEST_P(Ranks, ThatReserveUnequalSizesBothFailBeforeAnyRegistration) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    EXPECT_THAT([&] { group.Reserve((2 + 2 * trainer.index()) * kMiB); },
                FailsWith(COMMPOOL_RANK_MISMATCH, "rank 1"));
    EXPECT_EQ(group.stats().registrations, 0);
    EXPECT_EQ(group.stats().reserved_bytes, 0);
    if (OnSim()) {
      EXPECT_EQ(RegisterCalls(), 0);
    }
    group.Reserve(2 * kMiB);
    group.Close();
  });
}

TEST_P(Ranks, ThatLearnUnequalStepsBothFailBeforeAnyRegistration) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    // Both sizes round up to the same slab.
    const auto step = [&] {
      trainer.Acquire(group, kMiB + 512 * trainer.index()).Release();
      group.MarkStep();
    };
    EXPECT_THAT(step, FailsWith(COMMPOOL_RANK_MISMATCH, "rank 1"));
    EXPECT_EQ(group.stats().registrations, 0);
    if (OnSim()) {
      EXPECT_EQ(RegisterCalls(), 0);
    }
  });
}

TEST_P(Ranks, BothFailAndHoldNothingWhenOneIsOutOfMemory) {
  StartDaemon({"--host-limit", "16MiB", "--gpu-limit", "16MiB"});
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    // Rank 1's pool is filled so that exactly one rank finds room.
    const bool one_pool = !OnGpu() || GpuCount() == 1;
    Group other = trainer.session().OpenGroup(
        {.name = "other", .device = trainer.device().name(), .registration = Registration::kNone});
    if (trainer.index() == 1) other.Reserve((one_pool ? 12 : 16) * kMiB);
    trainer.rank().Barrier();

    EXPECT_THAT([&] { group.Reserve(4 * kMiB); },
                FailsWith(COMMPOOL_OUT_OF_MEMORY, one_pool ? "rank " : "rank 1"));
    EXPECT_EQ(group.stats().registrations, 0);
    other.Close();
    trainer.rank().Barrier();
    EXPECT_EQ(daemon().LeasedBytes(), 0);
    trainer.rank().Barrier();
    group.Reserve(4 * kMiB);
    group.Close();
  });
}

TEST_P(Ranks, NameTheOneThatNeverComes) {
  InTwoRanks([&](Trainer& trainer) {
    GroupOptions options = trainer.Options(GetParam());
    // Only the wait that is meant to run out is short.
    bool impatient = false;
    options.exchange = [&, exchange = options.exchange](auto round, auto mine, auto all, auto came,
                                                        Seconds limit) {
      exchange(round, mine, all, came, impatient ? Seconds(0.1) : limit);
    };
    Group group = trainer.session().OpenGroup(options);
    trainer.Connect(group);
    if (trainer.index() == 0) {
      impatient = true;
      EXPECT_THAT([&] { group.Reserve(2 * kMiB); }, FailsWith(COMMPOOL_TIMEOUT, "rank 1"));
      EXPECT_EQ(group.stats().registrations, 0);
      EXPECT_EQ(daemon().LeasedBytes(), 0);
    }
    trainer.rank().Barrier();
  });
}

TEST_P(Ranks, BothFailWhenOnesRegistrationDoes) {
  SKIP_UNLESS_SIM();
  if (GetParam() == Registration::kSymmetric) GTEST_SKIP() << "NCCL would hang in the other rank";
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    if (trainer.index() == 1) sim::Fail("ncclCommRegister");
    EXPECT_THAT([&] { group.Reserve(2 * kMiB); }, FailsWith(COMMPOOL_INTERNAL, "rank 1"));
    EXPECT_EQ(group.stats().reserved_bytes, 0);
    trainer.rank().Barrier();
  });
}

TEST_P(Ranks, CallNoNcclWhenTheyDestroyAGroupAfterAnAbort) {
  SKIP_UNLESS_GPU();
  InTwoRanks([&](Trainer& trainer) {
    const Stream& stream = trainer.device().stream();
    std::optional<Group> group = trainer.Open(GetParam());
    NcclCommunicator& communicator = *trainer.Connect(*group);
    group->Reserve(2 * kMiB);
    {
      const Buffer shard = trainer.Acquire(*group, 1024);
      const Buffer whole = trainer.Acquire(*group, 2048);
      // NCCL connects in its first collective, where the host itself waits for the peer.
      communicator.AllGather(shard.data(), whole.data(), 256, stream);
      stream.Synchronize();
      if (trainer.index() == 0) communicator.AllGather(shard.data(), whole.data(), 256, stream);
    }
    trainer.rank().Barrier();
    communicator.Abort();
    const std::int64_t calls = OnSim() ? sim::Count("nccl_calls") : 0;
    group.reset();
    if (OnSim()) {
      EXPECT_EQ(sim::Count("nccl_calls"), calls);
    }
    EXPECT_TRUE(WaitUntil([&] { return daemon().LeasedBytes() == 0; }));
  });
}

TEST_P(Ranks, KeepAKilledOnesSlabChargedOnlyIfItWasRegisteredAndUntilItsPeerLetsGo) {
  const auto body = [&](Trainer& trainer) {
    std::optional<Group> group = trainer.Open(GetParam());
    NcclCommunicator* communicator = trainer.Connect(*group);
    group->Reserve(2 * kMiB);
    Buffer buffer = trainer.Acquire(*group, kMiB);
    trainer.device().Fill(buffer, 3);
    trainer.rank().Barrier();
    if (trainer.index() == 1) std::raise(SIGKILL);

    std::vector<std::string> expected{"LEASE_STATE_ACTIVE"};
    if (communicator != nullptr) expected.emplace_back("LEASE_STATE_DRAINING");
    const auto states = [&] {
      std::vector<std::string> found;
      for (const LeaseView& lease : daemon().Leases()) found.push_back(lease.state);
      std::ranges::sort(found);
      return found;
    };
    EXPECT_TRUE(WaitUntil([&] { return states() == expected; })) << daemon().Ctl({"leases"});
    EXPECT_TRUE(trainer.device().Holds(buffer, 3));
    EXPECT_EQ(daemon().LeasedBytes(), expected.size() * 2 * kMiB);

    if (communicator != nullptr) communicator->Abort();
    buffer.Release();
    group.reset();
    EXPECT_TRUE(WaitUntil([&] { return daemon().LeasedBytes() == 0; }));
  };
  InTwoRanks(body, {0, 128 + SIGKILL});
}

INSTANTIATE_TEST_SUITE_P(, Ranks, ::testing::ValuesIn(EachRegistration::Modes()),
                         EachRegistration::Name);

using ExchangeOverNccl = Contract;

// A real NCCL is left out: its first collective blocks the host until the peer comes, so opening
// the group needs a longer deadline than a test of the deadline should wait for.
TEST_F(ExchangeOverNccl, TimesOutWhenARankNeverComes) {
  SKIP_UNLESS_SIM();
  InTwoRanks([&](Trainer& trainer) {
    NcclCommunicator& communicator = trainer.NewCommunicator();
    GroupOptions options = trainer.Options();
    options.exchange = nullptr;
    options.exchange_communicator = communicator.get();
    options.timeout = Seconds(2);
    trainer.rank().Barrier();
    Group group = trainer.session().OpenGroup(options);
    if (trainer.index() == 0) {
      EXPECT_THAT([&] { group.Reserve(2 * kMiB); }, FailsWith(COMMPOOL_TIMEOUT, "not every rank"));
    }
    trainer.rank().Barrier();
    communicator.Abort();
    // The library sees its all-gather end on a GPU. A simulated stream must be waited for first.
    const Context::Scope scope(trainer.device().context());
    CheckCuda(MoreCuda().cuCtxSynchronize(), "cuCtxSynchronize");
  });
}

}  // namespace
}  // namespace commpool::testing
