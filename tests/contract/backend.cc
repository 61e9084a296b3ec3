#include "tests/contract/backend.h"

#include <cstdlib>
#include <cstring>

#include "tests/sim/control.h"

namespace commpool::testing {

bool OnGpu() {
  const char* text = std::getenv("COMMPOOL_TEST_DEVICE");
  const std::string device = text != nullptr ? text : "cpu";
  if (device != "cpu" && device != "cuda") {
    throw Failure(Code::kInvalidArgument, "COMMPOOL_TEST_DEVICE is ", device, ", not cpu or cuda");
  }
  return device == "cuda";
}

bool OnSim() { return OnGpu() && sim::Present(); }

Device::Device(int ordinal) {
  if (!OnGpu()) return;
  stream_.emplace(context_.emplace(ordinal));
  // A real context is slow to make, and NCCL keeps state in it, so it outlives each test.
  if (CUcontext kept = nullptr; !OnSim()) {
    COMMPOOL_CUDA(cuDevicePrimaryCtxRetain, &kept, context_->gpu().device);
  }
  name_ = Cat("cuda:", ordinal);
  pool_ = context_->gpu().uuid;
}

void Device::Fill(const Buffer& buffer, std::uint8_t value) const {
  if (stream_) {
    stream_->Fill(buffer.data(), buffer.size(), value);
  } else {
    std::memset(buffer.data(), value, buffer.size());
  }
}

bool Device::Holds(const Buffer& buffer, std::uint8_t value) const {
  const std::vector<std::uint8_t> expected(buffer.size(), value);
  if (stream_) return stream_->Read(buffer.data(), buffer.size()) == expected;
  return std::memcmp(buffer.data(), expected.data(), expected.size()) == 0;
}

}  // namespace commpool::testing
