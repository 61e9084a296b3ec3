// Regions and turns, through the C++ header.
#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

class Regions : public Contract {
 protected:
  void SetUp() override { StartDaemon({"--host-limit", "256MiB", "--gpu-limit", "80MiB"}); }

  static Region Open(Trainer& trainer, const char* name, bool keep = true) {
    return trainer.session().OpenRegion(
        {.name = name, .device = trainer.device().name(), .keep = keep});
  }
};

TEST_F(Regions, KeptBytesComeBackAtTheSameAddressesAndTheRestAsZeros) {
  const Device& device = trainer().device();
  Region kept = Open(trainer(), "kept");
  Region dropped = Open(trainer(), "dropped", /*keep=*/false);
  const Buffer small = kept.Allocate(100);
  const Buffer large = kept.Allocate(9 * kMiB);
  const Buffer cache = dropped.Allocate(5 * kMiB);
  Turn turn = trainer().session().OpenTurn(
      {.regions = {&kept, &dropped}, .extra = 4 * kMiB, .device = device.name()});
  for (std::uint8_t round = 1; round < 4; ++round) {
    device.Fill(small, round);
    device.Fill(large, 10 + round);
    device.Fill(cache, 20 + round);
    turn.Release();
    EXPECT_EQ(daemon().LeasedBytes("host"), 10 * kMiB);
    EXPECT_EQ(daemon().LeasedBytes(), 10 * kMiB);
    turn.Take();
    EXPECT_EQ(daemon().LeasedBytes(device.pool()), 20 * kMiB);
    EXPECT_TRUE(device.Holds(small, round));
    EXPECT_TRUE(device.Holds(large, 10 + round));
    EXPECT_TRUE(device.Holds(cache, 0));
  }
}

TEST_F(Regions, ReleasedMemoryIsReusedOnlyOnceEveryStreamIsDoneWithIt) {
  SKIP_UNLESS_GPU();
  const Device& device = trainer().device();
  const Stream other(device.context());
  Region region = Open(trainer(), "reused");
  const Buffer neighbour = region.Allocate(512);
  Buffer first = region.Allocate(kMiB);
  void* const address = first.data();
  other.Fill(address, kMiB, 1);
  first.Release();
  const Buffer second = region.Allocate(kMiB);
  ASSERT_EQ(second.data(), address);
  device.Fill(second, 2);
  device.stream().Synchronize();
  other.Synchronize();
  EXPECT_TRUE(device.Holds(second, 2));
}

TEST_F(Regions, BuffersOutliveTheHandleAndTheirChunksGoWithThem) {
  Buffer buffer = Open(trainer(), "gone").Allocate(3 * kMiB);
  trainer().device().Fill(buffer, 7);
  EXPECT_TRUE(trainer().device().Holds(buffer, 7));
  EXPECT_EQ(daemon().LeasedBytes(), 4 * kMiB);
  buffer.Release();
  EXPECT_THAT(daemon().Leases(), ::testing::IsEmpty());
}

TEST_F(Regions, TwoProcessesTakeTurnsWithAPoolThatFitsOne) {
  InTwoRanks([&](Trainer& trainer) {
    const Device device(0);
    Region region =
        trainer.session().OpenRegion({.name = "side", .device = device.name(), .keep = OnGpu()});
    const Buffer buffer = region.Allocate((OnGpu() ? 60 : 160) * kMiB, nullptr, kLong);
    Turn turn = trainer.session().OpenTurn({.regions = {&region}});
    device.Fill(buffer, 1 + trainer.index());
    turn.Release();
    trainer.rank().Barrier();
    for (int round = 0; round < 3; ++round) {
      turn.Take(kLong);
      EXPECT_TRUE(device.Holds(buffer, OnGpu() ? 1 + trainer.index() : 0));
      turn.Release();
    }
  });
}

TEST_F(Regions, ATurnResumesItsGroupAndRegistersItAgain) {
  InTwoRanks([&](Trainer& trainer) {
    Group group = trainer.Open();
    trainer.Connect(group);
    group.Reserve(4 * kMiB);
    Region region = Open(trainer, "state");
    const Buffer buffer = region.Allocate(kMiB);
    Turn turn = trainer.session().OpenTurn({.regions = {&region}, .groups = {&group}});
    const Stats before = group.stats();
    turn.Release();
    EXPECT_EQ(group.stats().reserved_bytes, 0);
    turn.Take(kLong);
    EXPECT_EQ(group.stats().registered_bytes, before.registered_bytes);
    EXPECT_EQ(group.stats().reserved_bytes, 4 * kMiB);
    group.Close();
  });
}

TEST_F(Regions, AClaimChangesItsSize) {
  Claim claim = trainer().session().Claim(2 * kMiB, trainer().device().name());
  for (const std::uint64_t size : {40 * kMiB, 6 * kMiB}) {
    claim.Resize(size);
    EXPECT_EQ(daemon().LeasedBytes(), size);
  }
}

}  // namespace
}  // namespace commpool::testing
