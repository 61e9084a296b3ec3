// Addresses that outlast their memory, on the back end that $COMMPOOL_TEST_DEVICE names.
#include "client/src/memory/backing.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "common/cuda_driver.h"

namespace commpool::client {
namespace {

constexpr Bytes kChunk = 2 << 20;

class Backings : public ::testing::Test {
 protected:
  void SetUp() override {
    const char* device = std::getenv("COMMPOOL_TEST_DEVICE");
    if (device != nullptr && device == std::string_view("cuda")) scope_.emplace(gpu_.emplace(0));
  }

  const CudaDevice* gpu() const { return gpu_ ? &*gpu_ : nullptr; }

  Fd NewSlab() const {
    if (gpu_) return GpuAllocation::Create(gpu_->gpu(), kChunk).Export();
    Fd fd(::memfd_create("slab", MFD_CLOEXEC));
    CheckErrno(::ftruncate(fd.get(), kChunk), "cannot size a slab");
    return fd;
  }

  void Write(std::byte* at, std::uint8_t value) const {
    if (!gpu_) return void(std::memset(at, value, 1));
    COMMPOOL_CUDA(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(at), value, 1, nullptr);
    COMMPOOL_CUDA(cuStreamSynchronize, nullptr);
  }

  std::uint8_t Read(const std::byte* at) const {
    if (!gpu_) return static_cast<std::uint8_t>(*at);
    std::uint8_t value = 0;
    COMMPOOL_CUDA(cuMemcpyDtoHAsync, &value, reinterpret_cast<CUdeviceptr>(at), 1, nullptr);
    COMMPOOL_CUDA(cuStreamSynchronize, nullptr);
    return value;
  }

 private:
  std::optional<CudaDevice> gpu_;
  std::optional<CudaDevice::Scope> scope_;
};

TEST_F(Backings, ComeAndGoAtTheSameAddresses) {
  AddressRange range(gpu(), 2 * kChunk);
  const Fd first = NewSlab();
  const Fd second = NewSlab();
  std::optional<Backing> low(std::in_place, range, 0, kChunk, Backing::Source{gpu(), first.get()});
  Write(range.data(), 1);
  low.reset();
  low.emplace(range, 0, kChunk, Backing::Source{gpu(), second.get()});
  Write(range.data(), 2);
  const Backing high(range, kChunk, kChunk, {gpu(), first.get()});
  EXPECT_EQ(Read(range.data()), 2);
  EXPECT_EQ(Read(range.data() + kChunk), 1);
}

TEST_F(Backings, LeaveTheirAddressesReserved) {
  if (gpu() != nullptr) GTEST_SKIP() << "the driver keeps the reservation apart by itself";
  AddressRange range(nullptr, kChunk);
  const Fd slab = NewSlab();
  {
    const Backing gone(range, 0, kChunk, {.fd = slab.get()});
  }
  EXPECT_EQ(::mmap(range.data(), kChunk, PROT_READ,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
            MAP_FAILED);
}

TEST_F(Backings, ThatFailLeaveTheirPlaceFree) {
  AddressRange range(gpu(), kChunk);
  EXPECT_THROW(Backing(range, 0, kChunk, {gpu(), -1}), Failure);
  const Fd slab = NewSlab();
  const Backing backing(range, 0, kChunk, {gpu(), slab.get()});
  Write(range.data(), 3);
  EXPECT_EQ(Read(range.data()), 3);
}

TEST_F(Backings, AreRefusedWhereOneIsOrNcclMayRememberOne) {
  AddressRange range(gpu(), 2 * kChunk);
  const Fd slab = NewSlab();
  const Backing::Source source{gpu(), slab.get()};
  const Backing backing(range, 0, kChunk, source);
  EXPECT_DEATH(Backing(range, 0, kChunk, source), "are not free");
  EXPECT_DEATH((range.Quarantine(), Backing(range, kChunk, kChunk, source)), "NCCL may still know");
}

}  // namespace
}  // namespace commpool::client
