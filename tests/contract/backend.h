// The back end under test, chosen by $COMMPOOL_TEST_DEVICE: "cpu", the default, or "cuda". Whether
// "cuda" is simulated depends on which libcuda.so.1 the loader finds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commpool/commpool.hpp"
#include "tests/support/gpu.h"

namespace commpool::testing {

bool OnGpu();
bool OnSim();

// The host, or one GPU with a stream. It gets at a buffer's bytes in whichever way that needs.
class Device {
 public:
  explicit Device(int ordinal);

  const std::string& name() const { return name_; }  // For GroupOptions.
  const std::string& pool() const { return pool_; }  // As the daemon calls it.
  void* stream_handle() const { return stream_ ? stream_->get() : nullptr; }

  // REQUIRES: OnGpu().
  const Context& context() const { return *context_; }
  const Stream& stream() const { return *stream_; }

  void Fill(const Buffer& buffer, std::uint8_t value) const;
  bool Holds(const Buffer& buffer, std::uint8_t value) const;

 private:
  std::string name_ = "cpu";
  std::string pool_ = "host";
  std::optional<Context> context_;
  std::optional<Stream> stream_;
};

}  // namespace commpool::testing
