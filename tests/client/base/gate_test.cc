#include "client/src/base/gate.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <vector>

#include "client/src/base/interrupt.h"

namespace commpool::client {
namespace {

constexpr Seconds kHour{3600};

auto Fails(Code code, const char* text) {
  return ::testing::Throws<Failure>(
      ::testing::AllOf(::testing::Property(&Failure::code, code),
                       ::testing::Property(&Failure::what, ::testing::HasSubstr(text))));
}

class Gates : public ::testing::Test {
 protected:
  // Waits at `gate` on another thread. The result is what is left of the timeout.
  std::shared_future<Seconds> Knock(Gate& gate, std::optional<Seconds> timeout) {
    return std::async(std::launch::async, [this, &gate, timeout]() mutable {
      const Closable closable(closed_, "the thing");
      const MutexLock lock(mutex_);
      gate.Await(mutex_, timeout ? &*timeout : nullptr);
      return timeout.value_or(Seconds::zero());
    });
  }

  static bool StillWaits(const std::shared_future<Seconds>& knock) {
    return knock.wait_for(2 * Gate::kBriefWait) == std::future_status::timeout;
  }

  Mutex mutex_;
  std::atomic<bool> closed_{false};
  Gate gate_{"group dp", Gate::kForEver};
  ScopeGuard inside_ = gate_.Pass(mutex_, {});
};

TEST_F(Gates, LetOneThreadInAtATime) {
  int count = 0;
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 200; ++i) {
          const ScopeGuard pass = gate_.Pass(mutex_, {});
          const int before = count;
          std::this_thread::yield();
          count = before + 1;
        }
      });
    }
    inside_ = {};
  }
  EXPECT_EQ(count, 800);
}

TEST_F(Gates, EndAWaitAtItsOwnTimeout) {
  EXPECT_THAT([&] { Knock(gate_, Seconds(0.05)).get(); },
              Fails(Code::kTimeout, "waited 0.05 s for another thread's call on group dp"));
}

TEST_F(Gates, KeepToATimeoutThatIsLongerThanTheirPatienceAndTakeTheWaitOffIt) {
  Gate gate("region kv", Seconds(0.05));
  ScopeGuard inside = gate.Pass(mutex_, {});
  EXPECT_THAT([&] { Knock(gate, Seconds::zero()).get(); }, Fails(Code::kTimeout, "waited 0.05 s"));
  std::shared_future<Seconds> patient = Knock(gate, kHour);
  EXPECT_TRUE(StillWaits(patient));
  inside = {};
  EXPECT_LT(patient.get(), kHour - Seconds(0.1));
}

TEST_F(Gates, LetACallWithNoTimeoutWaitForWorkButNotForRoom) {
  std::shared_future<Seconds> hasty = Knock(gate_, Seconds::zero());
  EXPECT_TRUE(StillWaits(hasty));
  const ScopeGuard wait = gate_.NoteWait(kHour);
  std::shared_future<Seconds> untimed = Knock(gate_, std::nullopt);
  EXPECT_THAT([&] { hasty.get(); }, Fails(Code::kOutOfMemory, "waiting for room for group dp"));
  EXPECT_TRUE(StillWaits(untimed));
  inside_ = {};
  untimed.get();
}

TEST_F(Gates, WithNoPatienceRefuseASecondCall) {
  Gate gate("this turn", Gate::kNever);
  const ScopeGuard inside = gate.Pass(mutex_, {});
  EXPECT_THAT([&] { Knock(gate, kHour).get(); }, Fails(Code::kFailedPrecondition, "in progress"));
}

TEST_F(Gates, RefuseTheThreadThatIsInside) {
  EXPECT_THAT([&] { std::ignore = gate_.Pass(mutex_, kHour); },
              Fails(Code::kFailedPrecondition, "from inside"));
}

TEST_F(Gates, EndAWaitThatIsClosedOrInterrupted) {
  std::shared_future<Seconds> waiting = Knock(gate_, kHour);
  closed_ = true;
  EXPECT_THAT([&] { waiting.get(); }, Fails(Code::kFailedPrecondition, "the thing is closed"));
  closed_ = false;
  interrupt_handler = [] { return 1; };
  EXPECT_THAT([&] { Knock(gate_, kHour).get(); }, Fails(Code::kTimeout, "interrupted"));
  interrupt_handler = nullptr;
}

}  // namespace
}  // namespace commpool::client
