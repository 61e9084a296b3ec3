// A test that runs in ranks is worth nothing unless what goes wrong there reaches the test.
#include "tests/support/ranks.h"

#include <gmock/gmock.h>

#include <stdexcept>

namespace commpool::testing {
namespace {

using ::testing::_;
using ::testing::ElementsAre;

TEST(RunRanks, LetsRanksGatherFromEachOther) {
  const auto body = [](Rank& rank) {
    EXPECT_THAT(rank.Gather(10 * rank.index()), ElementsAre(0, 10, 20));
  };
  EXPECT_THAT(RunRanks(3, {}, body), ElementsAre(0, 0, 0));
}

TEST(RunRanks, ReportsAFailedExpectationInOneRank) {
  const auto body = [](Rank& rank) { EXPECT_EQ(rank.index(), 0) << "(meant to fail)"; };
  EXPECT_THAT(RunRanks(2, {}, body), ElementsAre(_, 1));
}

TEST(RunRanks, ReportsAnExceptionAndStopsTheRankThatWaits) {
  const auto body = [](Rank& rank) {
    if (rank.index() == 1) throw std::runtime_error("(meant to fail)");
    rank.Barrier();
  };
  EXPECT_THAT(RunRanks(2, {}, body), ElementsAre(128 + SIGTERM, 1));
}

}  // namespace
}  // namespace commpool::testing
