#include "tests/support/ranks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <list>

#include "common/failure.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace commpool::testing {
namespace {

constexpr const char* kRankVariable = "COMMPOOL_TEST_RANK";
constexpr const char* kStoreVariable = "COMMPOOL_TEST_STORE";
constexpr Seconds kBarrierLimit(45);
constexpr Seconds kJobLimit(60);

void Meet(const std::string& key, int rank, std::span<const std::byte> mine,
          std::span<std::byte> all, std::span<std::uint8_t> came, Seconds limit) {
  const auto size = static_cast<std::streamsize>(mine.size());
  const std::string draft = Cat(key, '-', rank, ".draft");
  std::ofstream(draft).write(reinterpret_cast<const char*>(mine.data()), size);
  std::filesystem::rename(draft, Cat(key, '-', rank));
  const auto all_came = [&] {
    for (std::size_t other = 0; other < came.size(); ++other) {
      std::ifstream file(Cat(key, '-', other));
      came[other] = file.read(reinterpret_cast<char*>(&all[other * mine.size()]), size) ? 1 : 0;
    }
    return std::ranges::count(came, 0) == 0;
  };
  std::ignore = WaitUntil(all_came, limit);
}

[[noreturn]] void BeRank(int size, const std::function<void(Rank&)>& body) {
  try {
    Rank rank(std::getenv(kStoreVariable), std::stoi(std::getenv(kRankVariable)), size);
    SCOPED_TRACE(Cat("in rank ", rank.index()));
    body(rank);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "rank " << std::getenv(kRankVariable) << " threw: " << error.what();
  }
  std::exit(::testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

Rank::Rank(std::filesystem::path store, int index, int size)
    : store_(std::move(store)), index_(index), size_(size) {}

Exchange Rank::NewExchange() {
  return [key = (store_ / Cat("exchange", exchanges_++)).string(), rank = index_](
             std::uint64_t round, auto mine, auto all, auto came, Seconds limit) {
    Meet(Cat(key, '-', round), rank, mine, all, came, limit);
  };
}

void Rank::GatherBytes(std::span<const std::byte> mine, std::span<std::byte> all) {
  std::vector<std::uint8_t> came(size_);
  Meet(store_ / Cat("gather-", gathers_++), index_, mine, all, came, kBarrierLimit);
  if (std::ranges::count(came, 0) != 0) {
    throw Failure(Code::kTimeout, "not every rank came to barrier ", gathers_);
  }
}

bool InRank() { return std::getenv(kRankVariable) != nullptr; }

std::vector<int> RunRanks(int size, const Environment& environment,
                          const std::function<void(Rank&)>& body) {
  if (InRank()) BeRank(size, body);

  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::vector<std::string> command{
      ThisProgram(), Cat("--gtest_filter=", test.test_suite_name(), '.', test.name()),
      "--gtest_brief=1"};
  const TempDir store;
  std::list<Subprocess> ranks;
  for (int rank = 0; rank < size; ++rank) {
    Environment variables = environment;
    variables[kRankVariable] = Cat(rank);
    variables[kStoreVariable] = store.path();
    ranks.emplace_back(command, variables);
  }
  const auto over = [&] {
    return std::ranges::all_of(ranks, [](Subprocess& rank) { return rank.Poll().has_value(); }) ||
           std::ranges::any_of(ranks, [](Subprocess& rank) {
             return rank.Poll().value_or(0) != 0 && rank.Poll() != 128 + SIGKILL;
           });
  };
  EXPECT_TRUE(WaitUntil(over, kJobLimit)) << "the ranks did not end";
  std::vector<int> statuses;
  for (Subprocess& rank : ranks) statuses.push_back(rank.Kill(SIGTERM));
  return statuses;
}

}  // namespace commpool::testing
