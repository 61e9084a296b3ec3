// CUDA IPC between two processes.
#include "tests/sim/sim_test.h"
#include "tests/support/ranks.h"
#include "tests/support/wait.h"

namespace commpool::testing {
namespace {

class SimulatedIpc : public SimTest {
 protected:
  static constexpr unsigned kLazy = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;

  // Rank 0 makes `buffer_` and `event_`, and rank 1 opens them.
  void Share(const std::function<void(Rank&)>& body) {
    const auto share = [&](Rank& rank) {
      CUipcEventHandle event{};
      if (rank.index() == 0) {
        ASSERT_EQ(cuMemAlloc(&buffer_, kSize), CUDA_SUCCESS);
        ASSERT_EQ(cuIpcGetMemHandle(&handle_, buffer_ + 5), CUDA_SUCCESS);
        cuEventCreate(&event_, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
        ASSERT_EQ(cuIpcGetEventHandle(&event, event_), CUDA_SUCCESS);
      }
      handle_ = rank.Gather(handle_)[0];
      event = rank.Gather(event)[0];
      if (rank.index() == 1) {
        ASSERT_EQ(cuIpcOpenMemHandle(&buffer_, handle_, kLazy), CUDA_SUCCESS);
        ASSERT_EQ(cuIpcOpenEventHandle(&event_, event), CUDA_SUCCESS);
      }
      rank.Barrier();
      body(rank);
      EXPECT_EQ(sim::TakeViolations(), "");
    };
    EXPECT_THAT(RunRanks(2, {}, share), ::testing::ElementsAre(0, 0));
  }

  void WriteAndRecord(std::uint8_t value) const {
    cuMemsetD8Async(buffer_, value, 1, stream_.get());
    cuEventRecord(event_, stream_.get());
  }

  int Read() const { return stream_.Read(reinterpret_cast<void*>(buffer_), 1)[0]; }

  CUipcMemHandle handle_{};
  CUdeviceptr buffer_ = 0;
  CUevent event_ = nullptr;
};

TEST_F(SimulatedIpc, OrdersAReaderAfterAnIdleWriterOnlyIfItWaitsForTheEvent) {
  Share([&](Rank& rank) {
    int before = 0xff;
    for (const int writer : {0, 1, 0}) {
      const auto value = static_cast<std::uint8_t>(before + 2);
      if (rank.index() == writer) WriteAndRecord(value);
      rank.Barrier();
      if (rank.index() != writer) {
        EXPECT_EQ(Read(), before);
        cuStreamWaitEvent(stream_.get(), event_, 0);
        EXPECT_EQ(Read(), value);
      }
      rank.Barrier();
      before = value;
    }
  });
}

TEST_F(SimulatedIpc, LetsTheHostPollAnotherProcesssRecord) {
  Share([&](Rank& rank) {
    if (rank.index() == 0) WriteAndRecord(7);
    rank.Barrier();
    if (rank.index() == 1) {
      EXPECT_EQ(cuEventQuery(event_), CUDA_ERROR_NOT_READY);
      EXPECT_TRUE(WaitUntil([&] { return cuEventQuery(event_) == CUDA_SUCCESS; }));
      EXPECT_EQ(Read(), 7);
    }
    rank.Barrier();
  });
}

TEST_F(SimulatedIpc, DoesNotWaitForARecordWhoseProcessHasEnded) {
  Share([&](Rank& rank) {
    if (rank.index() == 0) WriteAndRecord(7);
    rank.Barrier();
    if (rank.index() == 0) ::_exit(0);
    EXPECT_EQ(cuEventSynchronize(event_), CUDA_SUCCESS);
  });
}

TEST_F(SimulatedIpc, CountsTheOpensOfAHandleAndRefusesOneWhoseMemoryWasFreed) {
  Share([&](Rank& rank) {
    CUdeviceptr again = 0;
    if (rank.index() == 1) {
      EXPECT_EQ(cuIpcOpenMemHandle(&again, handle_, kLazy), CUDA_SUCCESS);
      EXPECT_EQ(again, buffer_);
      ExpectViolation(cuMemFree(buffer_), "did not come from cuMemAlloc");
      EXPECT_EQ(cuIpcCloseMemHandle(buffer_), CUDA_SUCCESS);
      EXPECT_EQ(Read(), 0xff);
      EXPECT_EQ(cuIpcCloseMemHandle(buffer_), CUDA_SUCCESS);
      ExpectViolation(cuIpcCloseMemHandle(buffer_), "did not come from cuIpcOpenMemHandle");
    }
    rank.Barrier();
    if (rank.index() == 0) {
      cuMemFree(buffer_);
      cuMemAlloc(&buffer_, kSize);
    }
    rank.Barrier();
    if (rank.index() == 1) {
      EXPECT_EQ(cuIpcOpenMemHandle(&again, handle_, kLazy), CUDA_ERROR_INVALID_HANDLE);
    }
    rank.Barrier();
  });
}

TEST_F(SimulatedIpc, RefusesCreatedMemoryAndAProcesssOwnHandles) {
  EXPECT_EQ(cuIpcGetMemHandle(&handle_, Address(memory_.data())), CUDA_ERROR_INVALID_VALUE);
  cuMemAlloc(&buffer_, kSize);
  cuEventCreate(&event_, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
  CUipcEventHandle event{};
  EXPECT_EQ(cuIpcGetMemHandle(&handle_, buffer_), CUDA_SUCCESS);
  EXPECT_EQ(cuIpcGetEventHandle(&event, event_), CUDA_SUCCESS);
  CUdeviceptr opened = 0;
  CUevent opened_event = nullptr;
  EXPECT_EQ(cuIpcOpenMemHandle(&opened, handle_, kLazy), CUDA_ERROR_INVALID_CONTEXT);
  EXPECT_EQ(cuIpcOpenEventHandle(&opened_event, event), CUDA_ERROR_INVALID_CONTEXT);
  cuEventDestroy(event_);
  cuMemFree(buffer_);
}

}  // namespace
}  // namespace commpool::testing
