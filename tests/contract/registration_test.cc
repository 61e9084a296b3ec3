// When slabs are registered, who creates them, and how they go back. One rank is enough for these.
#include <cstdlib>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;

class Registering : public EachRegistration {
 protected:
  void SetUp() override { SKIP_UNLESS_GPU(); }

  // Expects `count` registrations so far, by the library's account and by the simulated NCCL's.
  void ExpectRegistrations(const Group& group, int count) const {
    EXPECT_EQ(group.stats().registrations, count);
    if (OnSim()) {
      EXPECT_EQ(RegisterCalls() - calls_before_, count);
    }
  }

  void Step(Group& group) {
    {
      const Buffer first = trainer().Acquire(group, kMiB);
      const Buffer second = trainer().Acquire(group, 3 * kMiB);
    }
    group.MarkStep();
  }

 private:
  std::int64_t calls_before_ = OnSim() ? RegisterCalls() : 0;
};

TEST_P(Registering, HappensOncePerReservedSlabAndCommunicatorInTenThousandAcquires) {
  Group group = trainer().Open(GetParam());
  for (int i = 0; i < 3; ++i) trainer().Connect(group);
  group.Reserve(2 * kMiB);
  group.Reserve(4 * kMiB);
  for (int i = 0; i < 5000; ++i) {
    const Buffer large = trainer().Acquire(group, 4 * kMiB - i);
    const Buffer small = trainer().Acquire(group, kMiB + i);
    ASSERT_NE(large.slab(), small.slab());
  }
  EXPECT_EQ(group.stats().acquires, 10'000);
  EXPECT_EQ(group.stats().registered_bytes, 6 * kMiB);
  ExpectRegistrations(group, 2 * 3);
  group.Close();
}

TEST_P(Registering, HappensOncePerCommunicatorInTenThousandPlannedAcquires) {
  Group group = trainer().Open(GetParam());
  for (int i = 0; i < 2; ++i) trainer().Connect(group);
  for (int i = 0; i < 5000; ++i) Step(group);
  EXPECT_EQ(group.stats().acquires, 10'000);
  ExpectRegistrations(group, 2);
  group.Close();
}

TEST_P(Registering, WaitsForTheEndOfTheFirstStep) {
  Group group = trainer().Open(GetParam());
  trainer().Connect(group);
  trainer().Acquire(group, kMiB).Release();
  ExpectRegistrations(group, 0);
  group.MarkStep();
  ExpectRegistrations(group, 1);
  group.Close();
}

TEST_P(Registering, WithALateCommunicatorWaitsForABoundary) {
  Group group = trainer().Open(GetParam());
  const NcclCommunicator* first = trainer().Connect(group);
  Step(group);
  group.AddCommunicator(first->get(), "again");
  trainer().Connect(group);
  ExpectRegistrations(group, 1);
  Step(group);
  ExpectRegistrations(group, 2);
  EXPECT_EQ(group.stats().communicators, 2);
  group.Close();
}

TEST_P(Registering, TakesDepositedSlabsOnlyWhereTheDriverRefusesToExportAgain) {
  Group group = trainer().Open(GetParam());
  trainer().Connect(group);
  Buffer unregistered = trainer().Acquire(group, kMiB);
  EXPECT_THAT(daemon().Leases(), ElementsAre(Field(&LeaseView::origin, "SLAB_ORIGIN_DAEMON")));
  unregistered.Release();
  group.MarkStep();

  const bool deposited = group.stats().deposited_slabs == 1;
  EXPECT_THAT(daemon().Leases(),
              ElementsAre(Field(&LeaseView::origin,
                                deposited ? "SLAB_ORIGIN_CLIENT" : "SLAB_ORIGIN_DAEMON")));
  if (OnSim()) {
    const char* rule = std::getenv("COMMPOOL_SIM_REEXPORT");
    EXPECT_EQ(deposited, rule == nullptr || std::string(rule) != "allow");
  }
  group.Close();
}

TEST_P(Registering, CanBeTriedAgainAfterAnyDriverCallFails) {
  SKIP_UNLESS_SIM();
  const char* registers =
      GetParam() == Registration::kLocal ? "ncclCommRegister" : "ncclCommWindowRegister";
  const NcclCommunicator& first = trainer().NewCommunicator();
  const NcclCommunicator& second = trainer().NewCommunicator();
  for (const auto& [function, call] : {std::pair{"cuMemImportFromShareableHandle", 1},
                                       {"cuMemAddressReserve", 1},
                                       {"cuMemMap", 1},
                                       {"cuMemSetAccess", 1},
                                       {"cuMemRetainAllocationHandle", 1},
                                       {registers, 1},
                                       {registers, 2}}) {
    SCOPED_TRACE(Cat("call ", call, " to ", function));
    Group group = trainer().Open(GetParam());
    group.AddCommunicator(first.get(), "first");
    group.AddCommunicator(second.get(), "second");
    sim::Fail(function, call);
    EXPECT_THAT([&] { group.Reserve(2 * kMiB); }, FailsWith(COMMPOOL_INTERNAL, function));
    EXPECT_EQ(group.stats().reserved_bytes, 0);
    EXPECT_EQ(daemon().LeasedBytes(), 0);
    group.Reserve(2 * kMiB);
    EXPECT_EQ(group.stats().registered_bytes, 2 * kMiB);
    group.Close();
  }
}

TEST_P(Registering, IsNotUndoneByAGroupThatIsDestroyedWithoutClosing) {
  SKIP_UNLESS_SIM();
  std::optional<Group> group = trainer().Open(GetParam());
  NcclCommunicator& communicator = *trainer().Connect(*group);
  group->Reserve(2 * kMiB);
  const std::int64_t calls = sim::Count("nccl_calls");
  const std::int64_t reservations = sim::Count("reservations");
  group.reset();
  EXPECT_EQ(sim::Count("nccl_calls"), calls);
  EXPECT_EQ(sim::Count("reservations"), reservations) << "the addresses could get new pages";
  EXPECT_EQ(daemon().LeasedBytes(), 2 * kMiB) << "NCCL may still hold the memory";
  communicator.Abort();
}

TEST_P(Registering, MayBeUndoneForACommunicatorThatIsAboutToEnd) {
  Group open = trainer().Open(GetParam());
  Group abandoned = trainer().Open(GetParam());
  NcclCommunicator& communicator = trainer().NewCommunicator();
  for (Group* group : {&open, &abandoned}) {
    group->AddCommunicator(communicator.get(), "shared");
    group->Reserve(2 * kMiB);
  }
  abandoned.Abandon();
  EXPECT_TRUE(commpool_communicator_has_registrations(communicator.get()));
  ASSERT_EQ(commpool_communicator_deregister(communicator.get(), kLong.count()), COMMPOOL_OK);
  EXPECT_FALSE(commpool_communicator_has_registrations(communicator.get()));
  EXPECT_EQ(daemon().LeasedBytes(), 2 * kMiB);
  EXPECT_EQ(open.stats().registered_bytes, 0);
  communicator.Destroy();
  open.Close();
}

INSTANTIATE_TEST_SUITE_P(, Registering, ::testing::ValuesIn(EachRegistration::Modes()),
                         EachRegistration::Name);

using NoRegistration = Contract;

TEST_F(NoRegistration, LeavesTheDaemonsSlabsAsTheyAre) {
  Group group = trainer().Open(Registration::kNone);
  const Buffer buffer = trainer().Acquire(group, 2 * kMiB);
  EXPECT_EQ(group.stats().registered_bytes, 0);
  EXPECT_THAT(daemon().Leases(), ElementsAre(Field(&LeaseView::origin, "SLAB_ORIGIN_DAEMON")));
}

using Fallback = Contract;

TEST_F(Fallback, ToALocalRegistrationIsMadeAndReportedWhereWindowsAreNull) {
  SKIP_UNLESS_SIM();
  InTwoRanks([&](Trainer& trainer) {
    ::setenv("COMMPOOL_SIM_WINDOWS", "null", 1);
    Group group = trainer.Open(Registration::kSymmetric);
    const NcclCommunicator* communicator = trainer.Connect(group);
    EXPECT_EQ(group.registration(communicator->get()).registration, COMMPOOL_REGISTRATION_DEFAULT);
    group.Reserve(2 * kMiB);
    EXPECT_EQ(group.registration(communicator->get()).registration, COMMPOOL_REGISTRATION_LOCAL);
    EXPECT_EQ(group.stats().registered_bytes, 2 * kMiB);
    EXPECT_THAT(daemon().Ctl({"leases"}), ::testing::HasSubstr("local"));
    group.Close();
    EXPECT_EQ(sim::Count("ncclCommDeregister"), 1);
  });
}

TEST_F(Fallback, ToADepositIsMadeWhereOnlyTheClientCanExportToTheFabric) {
  SKIP_UNLESS_SIM();
  InTwoRanks([&](Trainer& trainer) {
    ::setenv("COMMPOOL_SIM_IMEX", "1", 1);
    Group group = trainer.Open(Registration::kSymmetric);
    trainer.Connect(group);
    group.Reserve(2 * kMiB);
    EXPECT_EQ(group.stats().deposited_slabs, 1);
    group.Close();
  });
}

}  // namespace
}  // namespace commpool::testing
