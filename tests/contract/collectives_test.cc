// Two processes run collectives from a group's buffers.
#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

constexpr std::size_t kCount = 64 << 10;  // Floats from each rank.

class Collectives : public EachRegistration {
 protected:
  void SetUp() override { SKIP_UNLESS_GPU(); }

  // An all-gather, then a reduce-scatter of what was gathered, with different values each time.
  void Run(Trainer& trainer, Group& group, const NcclCommunicator& communicator,
           std::size_t count = kCount) {
    ++round_;
    const Stream& stream = trainer.device().stream();
    Buffer shard = trainer.Acquire(group, count * sizeof(float));
    const Buffer whole = trainer.Acquire(group, 2 * count * sizeof(float));
    stream.Write(shard.data(), Values(trainer.index(), count, 1));
    communicator.AllGather(shard.data(), whole.data(), count, stream);
    shard.Release();
    const Buffer reduced = trainer.Acquire(group, count * sizeof(float));
    communicator.ReduceScatter(whole.data(), reduced.data(), count, stream);

    const auto* gathered = static_cast<const float*>(whole.data());
    for (const int rank : {0, 1}) {
      EXPECT_TRUE(stream.Read<float>(gathered + rank * count, count) == Values(rank, count, 1))
          << "all-gather, round " << round_;
    }
    EXPECT_TRUE(stream.Read<float>(reduced.data(), count) == Values(trainer.index(), count, 2))
        << "reduce-scatter, round " << round_;
  }

  // Only the simulated NCCL can tell whether a collective's buffers were registered. Ranks that
  // share a GPU talk through sockets, which copy.
  static void ExpectRegisteredCollectives(int count) {
    if (OnSim()) {
      EXPECT_EQ(sim::Count("registered_collectives"), GpuCount() > 1 ? count : 0);
    }
  }

 private:
  // Small whole numbers, so that sums are exact.
  std::vector<float> Values(int rank, std::size_t count, int times) const {
    std::vector<float> values(count);
    for (std::size_t i = 0; i < count; ++i) {
      values[i] = static_cast<float>(times * (i % 997 + 1000 * rank + 2000 * round_));
    }
    return values;
  }

  int round_ = 0;
};

TEST_P(Collectives, AreRightAndRegisteredInAReservedSlab) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    const NcclCommunicator& communicator = *trainer.Connect(group);
    group.Reserve(2 * kMiB);
    for (int step = 0; step < 3; ++step) {
      Run(trainer, group, communicator);
      group.MarkStep();
    }
    EXPECT_EQ(group.stats().registrations, 1);
    ExpectRegisteredCollectives(6);
    group.Close();
  });
}

TEST_P(Collectives, AreRightWhileLearningPlannedDepartingAndPlannedAgain) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    const NcclCommunicator& communicator = *trainer.Connect(group);
    const auto step = [&](std::size_t count) {
      Run(trainer, group, communicator, count);
      group.MarkStep();
    };
    step(kCount);
    ExpectRegisteredCollectives(0);
    step(kCount);
    ExpectRegisteredCollectives(2);

    step(8 * kCount);  // Too large for the first plan's slab.
    ExpectRegisteredCollectives(2);
    const Stats replanned = group.stats();
    EXPECT_EQ(replanned.departures, 1);
    EXPECT_EQ(replanned.plans, 2);
    EXPECT_EQ(replanned.slabs, 1);
    EXPECT_EQ(replanned.registrations, 2);

    step(kCount);
    step(8 * kCount);
    ExpectRegisteredCollectives(6);
    EXPECT_EQ(group.stats().daemon_calls, replanned.daemon_calls);
    group.Close();
  });
}

TEST_P(Collectives, AreRightOnNonBlockingCommunicatorsThatAlsoCarryTheExchange) {
  InTwoRanks([&](Trainer& trainer) {
    constexpr auto kNonBlocking = NcclCommunicator::Calls::kNonBlocking;
    const NcclCommunicator& communicator = trainer.NewCommunicator(kNonBlocking);
    GroupOptions options = trainer.Options(GetParam());
    options.exchange = nullptr;
    options.exchange_communicator = trainer.NewCommunicator(kNonBlocking).get();
    Group group = trainer.session().OpenGroup(options);
    group.AddCommunicator(communicator.get(), "dp");
    for (int step = 0; step < 3; ++step) {
      Run(trainer, group, communicator);
      group.MarkStep();
    }
    ExpectRegisteredCollectives(4);
    group.Close();
  });
}

TEST_P(Collectives, OfALateCommunicatorAreRegisteredFromTheNextStep) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open(GetParam());
    trainer.Connect(group);
    group.Reserve(2 * kMiB);
    const NcclCommunicator& late = *trainer.Connect(group);
    Run(trainer, group, late);
    ExpectRegisteredCollectives(0);
    group.MarkStep();
    Run(trainer, group, late);
    ExpectRegisteredCollectives(2);
    group.Close();
  });
}

// The simulated NCCL objects to any other order than streams, peers, deregistration, unmapping.
TEST_P(Collectives, StillQueuedAtCloseFinishBeforeTheSlabIsDeregistered) {
  InTwoRanks([&](Trainer& trainer) {
    const Stream& stream = trainer.device().stream();
    const DeviceMapping copy(trainer.device().context().gpu(), 2 * kMiB);
    const std::int64_t reservations = OnSim() ? sim::Count("reservations") : 0;
    Group group = trainer.Open(GetParam());
    NcclCommunicator& communicator = *trainer.Connect(group);
    group.Reserve(2 * kMiB);
    {
      const Buffer buffer = trainer.Acquire(group, 2 * sizeof(float));
      float* mine = static_cast<float*>(buffer.data()) + trainer.index();
      stream.Write(mine, std::vector{static_cast<float>(trainer.index() + 1)});
      communicator.AllGather(mine, buffer.data(), 1, stream);
      stream.Copy(copy.data(), buffer.data(), buffer.size());
    }
    group.Close();
    EXPECT_EQ(group.stats().slabs, 0);
    if (OnSim()) {
      EXPECT_EQ(DeregisterCalls(), 1);
      EXPECT_EQ(sim::Count("registrations"), 0);
      EXPECT_EQ(sim::Count("reservations"), reservations);
    }
    communicator.Destroy();
    EXPECT_THAT(stream.Read<float>(copy.data(), 2), ::testing::ElementsAre(1, 2));
  });
}

INSTANTIATE_TEST_SUITE_P(, Collectives, ::testing::ValuesIn(EachRegistration::Modes()),
                         EachRegistration::Name);

}  // namespace
}  // namespace commpool::testing
