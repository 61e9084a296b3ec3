// The fixture of the simulation's own tests, which link it directly.
#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <map>
#include <optional>
#include <string>

#include "tests/sim/control.h"
#include "tests/support/gpu.h"

namespace commpool::testing {

// Expects that a call failed, and was counted as breaking the rule that `words` come from.
inline void ExpectViolation(int result, const char* words) {
  EXPECT_NE(result, 0) << words;
  EXPECT_THAT(sim::TakeViolations(), ::testing::HasSubstr(words));
}

class SimTest : public ::testing::Test {
 protected:
  static constexpr std::size_t kSize = 2 << 20;

  void TearDown() override {
    sim::ClearFaults();
    EXPECT_EQ(sim::TakeViolations(), "");
    for (const auto& [name, value] : replaced_) {
      value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
    }
  }

  // Sets an environment variable until the test ends.
  void Set(const char* name, const std::string& value) {
    const char* old = std::getenv(name);
    replaced_.emplace(name, old != nullptr ? std::optional<std::string>(old) : std::nullopt);
    ::setenv(name, value.c_str(), 1);
  }

  const Gpu& gpu() const { return context_.gpu(); }

  Context context_{0};
  Context::Scope scope_{context_};
  DeviceMapping memory_{gpu(), kSize};
  Stream stream_{context_};

 private:
  std::map<std::string, std::optional<std::string>> replaced_;
};

}  // namespace commpool::testing
