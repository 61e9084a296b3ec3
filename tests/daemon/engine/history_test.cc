#include "daemon/engine/history.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace commpool::daemon {
namespace {

using namespace std::chrono_literals;
using EntryKind = HistoryEntry::Kind;

constexpr WallTime kDawn{};

Lease LeaseOf(std::uint64_t id, int pid, const std::string& tenant = "uid:1") {
  return {.id = LeaseId{id}, .tenant = tenant, .holder = Holder{SessionId{1}, pid}};
}

auto CountOf(const History& history, EntryKind kind) {
  return std::ranges::count(history.entries(), kind,
                            [](const auto& each) { return each.second.kind; });
}

TEST(History, AHoldLastsFromAProcessFirstLeaseToItsLast) {
  History history;
  history.NoteLease(LeaseOf(1, 10), 4, kDawn);
  history.NoteLease(LeaseOf(2, 10), 3, kDawn + 1s);
  history.NoteLease(LeaseOf(1, 10), 0, kDawn + 2s);
  history.NoteLease(LeaseOf(2, 10), 5, kDawn + 3s);
  ASSERT_EQ(history.entries().size(), 1);
  const HistoryEntry& hold = history.entries().begin()->second;
  EXPECT_EQ(hold.end, std::nullopt);
  history.NoteLease(LeaseOf(2, 10), 0, kDawn + 4s);
  EXPECT_EQ(hold.end, kDawn + 4s);
  EXPECT_EQ(hold.size, 7);

  history.NoteLease(LeaseOf(3, 10), 4, kDawn + 5s);
  history.NoteLease(LeaseOf(3, 10), 0, kDawn + 5s + 1ms);
  EXPECT_EQ(history.entries().size(), 1);
}

TEST(History, AWaitIsBehindTheLargestOtherHoldersThatAreInItsWay) {
  History history;
  for (int pid = 1; pid <= 5; ++pid) {
    history.NoteLease(LeaseOf(pid, pid, pid == 1 ? "uid:2" : "uid:1"), pid, kDawn);
  }
  const auto behind = [&](const Subject& who, Obstacle obstacle) {
    std::vector<int> pids;
    const History::Id id = history.BeginWait(who, 1, kDawn, obstacle, "");
    for (const auto& blocker : history.entries().at(id).behind) pids.push_back(blocker.who.pid);
    return pids;
  };
  EXPECT_EQ(behind({.pid = 4, .tenant = "uid:2"}, Obstacle::kRoom), std::vector({5, 3, 2}));
  EXPECT_EQ(behind({.pid = 4, .tenant = "uid:2"}, Obstacle::kQuota), std::vector({1}));
  EXPECT_TRUE(behind({.pool = PoolId{1}, .pid = 4}, Obstacle::kRoom).empty());
}

TEST(History, AFloodOfOneKindDropsOnlyItsOwnOldestEntries) {
  constexpr std::size_t kBudget = 10'000;
  History history(kBudget);
  history.NoteDeath({.pid = 1}, 1, kDawn);
  const Failure why(Code::kOutOfMemory, std::string(1000, 'x'));
  for (int pid = 1; pid <= 1000; ++pid) history.NoteRefusal({.pid = pid}, 1, why, kDawn);
  const auto kept = CountOf(history, EntryKind::kRefusal);
  EXPECT_GE(kept, 5);
  EXPECT_LT(kept, 10);
  EXPECT_EQ(history.dropped(), 1000 - kept);
  EXPECT_EQ(history.entries().rbegin()->second.who.pid, 1000);
  EXPECT_EQ(CountOf(history, EntryKind::kDeath), 1);
}

}  // namespace
}  // namespace commpool::daemon
