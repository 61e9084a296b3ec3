// The C++ owners at awkward moments: moved from, rebound under a call, and left behind by exit().
#include <gtest/gtest.h>

#include <cstring>
#include <future>

#include "commpool/commpool.hpp"
#include "tests/support/daemon_process.h"
#include "tests/support/errors.h"
#include "tests/support/wait.h"

namespace commpool::testing {
namespace {

void Echo(std::uint64_t /*round*/, std::span<const std::byte> mine, std::span<std::byte> all,
          std::span<std::uint8_t> came, Seconds /*timeout*/) {
  for (std::size_t rank = 0; rank < came.size(); ++rank) {
    std::memcpy(&all[rank * mine.size()], mine.data(), mine.size());
    came[rank] = 1;
  }
}

class Handles : public ::testing::Test {
 protected:
  static GroupOptions TwoRanks(Exchange exchange) {
    return {.name = "dp", .size = 2, .check = true, .exchange = std::move(exchange)};
  }

  DaemonProcess daemon_{{"--host-limit", "8MiB"}};
  Session session_ = Session::Connect(daemon_.dir());
};

TEST_F(Handles, ThatHaveBeenMovedFromRefuseEveryCall) {
  Group group = session_.OpenGroup({.name = "dp"});
  Buffer buffer = group.Acquire(1);
  Claim claim = session_.Claim(1);
  auto receiving = std::async(std::launch::async, [&] { return session_.Receive("a"); });
  Sender sender = session_.Send("a");
  Receiver receiver = receiving.get();
  const std::vector<std::function<void()>> calls = {[&] { group.AddCommunicator(&group, ""); },
                                                    [&] { group.registration(&group); },
                                                    [&] { group.Reserve(1); },
                                                    [&] { std::ignore = group.Acquire(1); },
                                                    [&] { group.MarkStep(); },
                                                    [&] { group.Trim(); },
                                                    [&] { group.Unpin(nullptr); },
                                                    [&] { group.Suspend(); },
                                                    [&] { group.Resume(); },
                                                    [&] { std::ignore = group.Claim(1); },
                                                    [&] { group.Rebind(Echo); },
                                                    [&] { group.Close(); },
                                                    [&] { group.Abandon(); },
                                                    [&] { group.Allocator(); },
                                                    [&] { group.stats(); },
                                                    [&] { group.plan(); },
                                                    [&] { buffer.RecordStream(nullptr); },
                                                    [&] { buffer.HandToStream(nullptr); },
                                                    [&] { buffer.EndUse(nullptr); },
                                                    [&] { buffer.revoked(); },
                                                    [&] { buffer.Publish(); },
                                                    [&] { claim.revoked(); },
                                                    [&] { std::ignore = sender.Next(1); },
                                                    [&] { sender.Post({}, 0); },
                                                    [&] { sender.Finish(); },
                                                    [&] { std::ignore = receiver.Next(); },
                                                    [&] { session_.OpenGroup({.name = "dp"}); },
                                                    [&] { std::ignore = session_.Claim(1); },
                                                    [&] { std::ignore = session_.Create("b", 1); },
                                                    [&] { std::ignore = session_.Open("b"); },
                                                    [&] { std::ignore = session_.Attach("b"); },
                                                    [&] { session_.Unlink("b"); },
                                                    [&] { session_.Send("b"); },
                                                    [&] { session_.Receive("b"); }};
  const std::tuple moved(std::move(group), std::move(buffer), std::move(claim), std::move(sender),
                         std::move(receiver), std::move(session_));
  for (const auto& call : calls) EXPECT_THAT(call, FailsWith(COMMPOOL_INVALID_ARGUMENT, "NULL"));
}

TEST_F(Handles, KeepTheExchangeThatACallIsInUntilThatCallHasEnded) {
  std::promise<void> inside;
  std::promise<void> go_on;
  auto connection = std::make_shared<int>();
  const std::weak_ptr<int> alive = connection;
  Group group = session_.OpenGroup(TwoRanks(
      [&, connection = std::move(connection)](auto round, auto mine, auto all, auto came, auto t) {
        if (round == 1) {
          inside.set_value();
          go_on.get_future().wait();
        }
        Echo(round, mine, all, came, t);
      }));
  auto step = std::async(std::launch::async, [&] { group.MarkStep(); });
  inside.get_future().wait();
  auto rebind = std::async(std::launch::async, [&] { group.Rebind(Echo); });
  EXPECT_EQ(rebind.wait_for(Seconds(0.2)), std::future_status::timeout);
  EXPECT_FALSE(alive.expired());
  go_on.set_value();
  step.get();
  rebind.get();
  EXPECT_TRUE(alive.expired());
}

// The child of a death test connects for itself.
TEST_F(Handles, LetAProcessExitFromItsExchange) {
  const auto exit_in_exchange = [&] {
    static Group group =
        Session::Connect(daemon_.dir())
            .OpenGroup(TwoRanks([](auto round, auto mine, auto all, auto came, auto t) {
              if (round > 0) std::exit(3);
              Echo(round, mine, all, came, t);
            }));
    group.MarkStep();
  };
  ASSERT_TRUE(WaitUntilOtherThreadsSleep());
  EXPECT_EXIT(exit_in_exchange(), ::testing::ExitedWithCode(3), "");
}

TEST_F(Handles, LetAProcessExitFromItsInterruptHandler) {
  const Claim full = session_.Claim(8 << 20);
  const auto exit_in_wait = [&] {
    static Group group = Session::Connect(daemon_.dir()).OpenGroup({.name = "dp"});
    commpool_set_interrupt_handler([]() -> int { std::exit(3); });
    group.Reserve(1, Seconds(3600));
  };
  ASSERT_TRUE(WaitUntilOtherThreadsSleep());
  EXPECT_EXIT(exit_in_wait(), ::testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace commpool::testing
