// Each rule of the simulated NCCL fires.
#include <gmock/gmock.h>

#include <optional>

#include "tests/sim/sim_test.h"
#include "tests/support/nccl_communicator.h"
#include "tests/support/ranks.h"
#include "tests/support/wait.h"

namespace commpool::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class SimulatedNccl : public SimTest {
 protected:
  void Alone(NcclCommunicator::Calls calls = NcclCommunicator::Calls::kBlocking) {
    communicator_.emplace(context_, NewNcclId(), 0, 1, calls);
  }

  void InTwoRanks(const std::function<void(Rank&)>& body) {
    EXPECT_THAT(RunRanks(2, {},
                         [&](Rank& rank) {
                           communicator_.emplace(context_, rank.Gather(NewNcclId())[0],
                                                 rank.index(), 2);
                           body(rank);
                           EXPECT_EQ(sim::TakeViolations(), "");
                           rank.Barrier();
                           communicator_.reset();
                         }),
                Each(0));
  }

  ncclComm_t comm() const { return communicator_->get(); }
  ncclResult_t Register() { return ncclCommRegister(comm(), memory_.data(), kSize, &handle_); }
  ncclResult_t RegisterWindow(std::size_t size = kSize) {
    return ncclCommWindowRegister(comm(), memory_.data(), size, &window_, NCCL_WIN_COLL_SYMMETRIC);
  }

  // One float from each rank.
  void AllGather(std::size_t output_offset = 512) {
    communicator_->AllGather(memory_.data(), memory_.data() + output_offset, 1, stream_);
  }

  std::optional<NcclCommunicator> communicator_;
  void* handle_ = nullptr;
  ncclWindow_t window_ = nullptr;
};

TEST_F(SimulatedNccl, ComputesCollectivesAcrossProcesses) {
  InTwoRanks([&](Rank& rank) {
    const auto scale = static_cast<float>(rank.index() + 1);
    std::byte* data = memory_.data();
    stream_.Write(data, std::vector{scale, 10 * scale});
    communicator_->AllGather(data, data + 512, 2, stream_);
    communicator_->ReduceScatter(data, data + 1024, 1, stream_);
    ncclAllReduce(data, data, 2, ncclFloat32, ncclMax, comm(), stream_.get());
    EXPECT_THAT(stream_.Read<float>(data + 512, 4), ElementsAre(1, 10, 2, 20));
    EXPECT_THAT(stream_.Read<float>(data + 1024, 1), ElementsAre(rank.index() == 0 ? 3 : 30));
    EXPECT_THAT(stream_.Read<float>(data, 2), ElementsAre(2, 20));
    EXPECT_EQ(sim::Count("unregistered_collectives"), 3);
  });
}

TEST_F(SimulatedNccl, RunsACollectiveThatOnlyThePeerWaitsFor) {
  InTwoRanks([&](Rank& rank) {
    AllGather();
    if (rank.index() == 0) stream_.Synchronize();
    rank.Barrier();
    EXPECT_TRUE(WaitUntil([] { return sim::Count("unregistered_collectives") == 1; }));
  });
}

TEST_F(SimulatedNccl, AnswersQueriesWhileAPeerIsAbsentAndFreesTheStreamOnAbort) {
  InTwoRanks([&](Rank& rank) {
    if (rank.index() == 1) return;
    AllGather();
    for (int i = 0; i < 100; ++i) ASSERT_EQ(cuStreamQuery(stream_.get()), CUDA_ERROR_NOT_READY);
    communicator_->Abort();
    EXPECT_EQ(cuStreamQuery(stream_.get()), CUDA_SUCCESS);
  });
}

TEST_F(SimulatedNccl, ReportsAWaitThatWouldNeverEnd) {
  InTwoRanks([&](Rank& rank) {
    if (rank.index() == 1) return;
    ::setenv("COMMPOOL_SIM_PATIENCE", "0.05", 1);
    ExpectViolation(RegisterWindow(), "would wait for ever");
  });
}

TEST_F(SimulatedNccl, RefusesWindowsOfUnequalSize) {
  InTwoRanks([&](Rank& rank) {
    ExpectViolation(RegisterWindow(kSize >> rank.index()), "differ in size");
  });
}

TEST_F(SimulatedNccl, CorruptsACollectiveAtUnequalWindowOffsets) {
  InTwoRanks([&](Rank& rank) {
    ASSERT_EQ(RegisterWindow(), ncclSuccess);
    const std::size_t offset = 512 << rank.index();
    AllGather(offset);
    EXPECT_THAT(stream_.Read(memory_.data() + offset, 8), Each(0xff));
    ExpectViolation(communicator_->Settle(), "different window offsets");
  });
}

TEST_F(SimulatedNccl, RefusesAMixOfRegisteredAndUnregisteredBuffers) {
  InTwoRanks([&](Rank& rank) {
    if (rank.index() == 0) Register();
    AllGather();
    stream_.Synchronize();
    ExpectViolation(communicator_->Settle(), "mix registered and unregistered");
  });
}

TEST_F(SimulatedNccl, RefusesToUnmapRegisteredMemoryThatAPeerUses) {
  InTwoRanks([&](Rank& rank) {
    Register();
    if (rank.index() == 0) {
      AllGather();
      for (int i = 0; i < 2; ++i) cuStreamQuery(stream_.get());
    }
    rank.Barrier();
    if (rank.index() == 1) {
      ExpectViolation(cuMemUnmap(Address(memory_.data()), kSize), "peers use it");
    }
  });
}

TEST_F(SimulatedNccl, RefusesToDeregisterOnceAPeerIsGone) {
  InTwoRanks([&](Rank& rank) {
    Register();
    if (rank.index() == 1) communicator_->Abort();
    rank.Barrier();
    if (rank.index() == 0) ExpectViolation(ncclCommDeregister(comm(), handle_), "a peer is gone");
  });
}

TEST_F(SimulatedNccl, RegistersImportedMemoryOnlyIfItCanBeExportedAgain) {
  Alone();
  const DeviceMapping imported(
      gpu(), GpuAllocation::Import(GpuAllocation::Create(gpu(), kSize).Export().get()), kSize);
  ::setenv("COMMPOOL_SIM_REEXPORT", "refuse", 1);
  ExpectViolation(ncclCommRegister(comm(), imported.data(), kSize, &handle_), "was imported");
  ::setenv("COMMPOOL_SIM_REEXPORT", "allow", 1);
  ASSERT_EQ(ncclCommRegister(comm(), imported.data(), kSize, &handle_), ncclSuccess);
  EXPECT_EQ(ncclCommDeregister(comm(), handle_), ncclSuccess);
}

TEST_F(SimulatedNccl, RefusesTheWrongCallToDeregister) {
  Alone();
  Register();
  RegisterWindow();
  ExpectViolation(ncclCommDeregister(comm(), window_), "wrong call");
  ExpectViolation(ncclCommWindowDeregister(comm(), static_cast<ncclWindow_t>(handle_)),
                  "wrong call");
}

TEST_F(SimulatedNccl, RefusesToDeregisterOrDestroyWithWorkQueued) {
  Alone();
  Register();
  AllGather();
  ExpectViolation(ncclCommDeregister(comm(), handle_), "queued work");
  ExpectViolation(ncclCommDestroy(comm()), "collectives queued");
  stream_.Synchronize();
  EXPECT_EQ(ncclCommDeregister(comm(), handle_), ncclSuccess);
}

TEST_F(SimulatedNccl, RefusesToDeregisterAfterAbortOrDestroy) {
  for (const auto end : {&NcclCommunicator::Abort, &NcclCommunicator::Destroy}) {
    Alone();
    Register();
    ncclComm_t stale = comm();
    (*communicator_.*end)();
    ExpectViolation(ncclCommDeregister(stale, handle_), "destroyed or aborted");
  }
}

TEST_F(SimulatedNccl, LetsIdleRegisteredMemoryBeUnmappedButNotItsAddressBeReused) {
  Alone();
  Register();
  const CUdeviceptr address = Address(memory_.data());
  const GpuAllocation fresh = GpuAllocation::Create(gpu(), kSize);
  ASSERT_EQ(cuMemUnmap(address, kSize), CUDA_SUCCESS);
  ExpectViolation(cuMemMap(address, kSize, 0, fresh.handle(), 0), "new pages");
  ExpectViolation(cuMemAddressFree(address, kSize), "registered address is freed");
  ExpectViolation(ncclCommDeregister(comm(), handle_), "unmapped first");
  communicator_->Destroy();
  EXPECT_EQ(cuMemMap(address, kSize, 0, fresh.handle(), 0), CUDA_SUCCESS);
}

TEST_F(SimulatedNccl, WritesANonBlockingWindowsHandleLater) {
  Alone(NcclCommunicator::Calls::kNonBlocking);
  ASSERT_EQ(RegisterWindow(), ncclInProgress);
  EXPECT_EQ(window_, nullptr);
  ExpectViolation(Register(), "still in progress");
  EXPECT_EQ(communicator_->Settle(), ncclSuccess);
  EXPECT_NE(window_, nullptr);
}

}  // namespace
}  // namespace commpool::testing
