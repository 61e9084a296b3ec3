// Three ranks, as threads, on the host pool of a real daemon.
#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <thread>

#include "tests/client/group/workload.h"
#include "tests/support/daemon_process.h"
#include "tests/support/errors.h"

namespace commpool::testing {
namespace {

constexpr int kRanks = 3;

class Agreement : public ::testing::Test {
 protected:
  GroupOptions Options(int rank) {
    return {.name = "dp",
            .rank = rank,
            .size = kRanks,
            .check = true,
            .exchange = std::bind_front(&Agreement::Exchange, this, rank),
            .timeout = timeout_};
  }

  void OnEachRank(const std::function<void(int)>& body) {
    std::vector<std::jthread> ranks(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks[rank] = std::jthread([&, rank] { EXPECT_NO_THROW(body(rank)); });
    }
  }

  void WithGroup(const std::function<void(Group&, int)>& body) {
    OnEachRank([&](int rank) {
      Group group = Session::Connect(daemon_.dir()).OpenGroup(Options(rank));
      body(group, rank);
    });
  }

  DaemonProcess daemon_{{"--host-limit", "64MiB"}};
  Seconds timeout_{60};
  std::function<void(int)> in_exchange_ = [](int) {};

 private:
  void Exchange(int rank, std::uint64_t round, std::span<const std::byte> mine,
                std::span<std::byte> all, std::span<std::uint8_t> came, Seconds timeout) {
    in_exchange_(rank);
    std::unique_lock lock(mutex_);
    auto& votes = rounds_[round];
    votes[rank].assign(mine.begin(), mine.end());
    voted_.notify_all();
    voted_.wait_for(lock, timeout, [&] { return votes.size() == kRanks; });
    for (const auto& [voter, vote] : votes) {
      std::ranges::copy(vote, all.subspan(voter * mine.size()).begin());
      came[voter] = 1;
    }
  }

  std::mutex mutex_;
  std::condition_variable voted_;
  std::map<std::uint64_t, std::map<int, std::vector<std::byte>>> rounds_;
};

TEST_F(Agreement, RanksThatMakeEqualCallsAgreeWhateverTheCalls) {
  WithGroup([](Group& group, int) {
    EXPECT_EQ(group.stats().local_ranks, kRanks);
    RunIrregularly(group, 3, 60);
    EXPECT_GT(group.stats().planned_acquires, 0);
  });
  EXPECT_EQ(daemon_.LeasedBytes(), 0);
}

TEST_F(Agreement, AnOddSizeFailsEveryRankAndTheyCanGoOn) {
  WithGroup([](Group& group, int rank) {
    EXPECT_THAT([&] { std::ignore = group.Acquire(rank == 0 ? 100 : 200); },
                FailsWith(COMMPOOL_RANK_MISMATCH, "rank 0 is acquiring 100 bytes"));
    EXPECT_EQ(group.stats().reserved_bytes, 0);
    group.Acquire(200).Release();
    group.MarkStep();
  });
}

TEST_F(Agreement, AnOddCallIsNamed) {
  WithGroup([](Group& group, int rank) {
    EXPECT_THAT([&] { rank == 2 ? group.MarkStep() : group.Reserve(kMiB); },
                FailsWith(COMMPOOL_RANK_MISMATCH, "rank 2 is ending a step"));
  });
}

TEST_F(Agreement, AnotherOrderOfReleasesFailsBeforeAPlanIsMade) {
  WithGroup([](Group& group, int rank) {
    Workload workload(group);
    workload.Run(rank == 1 ? Calls{{0, kKiB}, {1, kMiB}, {0, 0}, {1, 0}}
                           : Calls{{0, kKiB}, {0, kMiB}, {0, 0}});
    EXPECT_THAT([&] { group.MarkStep(); }, FailsWith(COMMPOOL_RANK_MISMATCH, "rank 1 is"));
    EXPECT_EQ(group.stats().plans, 0);
    workload.Step({{0, kKiB}, {0, 0}});
    EXPECT_EQ(group.stats().plans, 1);
  });
}

TEST_F(Agreement, OtherOptionsFailTheOpening) {
  OnEachRank([&](int rank) {
    GroupOptions options = Options(rank);
    options.check = rank != 1;
    EXPECT_THAT([&] { Session::Connect(daemon_.dir()).OpenGroup(options); },
                FailsWith(COMMPOOL_RANK_MISMATCH, "rank 1 is opening"));
  });
}

TEST_F(Agreement, OneRankOutOfMemoryFailsAllAndTheyGiveTheirSlabsBack) {
  WithGroup([](Group& group, int) {
    EXPECT_THAT([&] { group.Reserve(30 * kMiB); },
                FailsWith(COMMPOOL_OUT_OF_MEMORY, "of group dp"));
    EXPECT_EQ(group.stats().reserved_bytes, 0);
  });
  EXPECT_EQ(daemon_.LeasedBytes(), 0);
}

TEST_F(Agreement, ARankThatNeverComesIsNamed) {
  timeout_ = Seconds(2);
  WithGroup([](Group& group, int rank) {
    if (rank == 1) return;
    EXPECT_THAT([&] { group.Reserve(kMiB); },
                FailsWith(COMMPOOL_TIMEOUT, "rank 1 of group dp did not come"));
  });
}

thread_local std::function<void()> finalizer = [] {};

TEST_F(Agreement, TheExchangeMayReleaseBuffersButNotCallTheGroup) {
  in_exchange_ = [](int) { std::exchange(finalizer, [] {})(); };
  WithGroup([](Group& group, int) {
    Buffer garbage = group.Acquire(kMiB);
    finalizer = [&] {
      garbage.Release();
      EXPECT_EQ(group.stats().live_buffers, 1);
      EXPECT_THAT([&] { group.Trim(); }, FailsWith(COMMPOOL_FAILED_PRECONDITION, "own exchange"));
    };
    group.MarkStep();
    EXPECT_EQ(group.stats().live_buffers, 0);
  });
}

}  // namespace
}  // namespace commpool::testing
