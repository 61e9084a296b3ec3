// The arithmetic of the links, with no clock.
#include "tests/sim/driver/traffic.h"

#include <gmock/gmock.h>

namespace commpool::sim {
namespace {

using enum Route;

// With both directions busy, one keeps a half and the other four fifths.
Traffic Idle() { return Traffic({.to_gpu = 0.5, .to_host = 0.8}, /*now=*/100); }

TEST(Traffic, CarriesTheCopiesOfOneDirectionInTurn) {
  Traffic traffic = Idle();
  traffic.Add({.id = 1, .route = kToGpu, .seconds = 2});
  traffic.Add({.id = 2, .route = kToGpu, .seconds = 3});
  EXPECT_DOUBLE_EQ(traffic.EndOf(1), 102);
  EXPECT_DOUBLE_EQ(traffic.EndOf(2), 105);
}

TEST(Traffic, SlowsEachDirectionOnlyWhileTheOtherIsBusy) {
  Traffic traffic = Idle();
  traffic.Add({.id = 1, .route = kToGpu, .seconds = 4});
  traffic.Add({.id = 2, .route = kToHost, .seconds = 4});
  EXPECT_DOUBLE_EQ(traffic.EndOf(2), 105);
  EXPECT_DOUBLE_EQ(traffic.EndOf(1), 106.5);  // 2.5 of its 4 were done by 105.
}

TEST(Traffic, PutsOffACopyUnderWayWhenTheOtherDirectionStarts) {
  Traffic traffic = Idle();
  traffic.Add({.id = 1, .route = kToGpu, .seconds = 4});
  traffic.RunUntil(103);
  EXPECT_DOUBLE_EQ(traffic.EndOf(1), 104);
  traffic.Add({.id = 2, .route = kToHost, .seconds = 4});
  EXPECT_DOUBLE_EQ(traffic.EndOf(1), 105);
  EXPECT_DOUBLE_EQ(traffic.EndOf(2), 107.4);  // 1.6 of its 4 were done by 105.
}

TEST(Traffic, KeepsCardsAndRoutesApart) {
  Traffic traffic = Idle();
  traffic.Add({.id = 1, .gpu = 0, .route = kToGpu, .seconds = 1});
  traffic.Add({.id = 2, .gpu = 1, .route = kToHost, .seconds = 1});
  traffic.Add({.id = 3, .gpu = 0, .route = kWithinGpu, .seconds = 1});
  traffic.Add({.id = 4, .gpu = 0, .route = kBetweenGpus, .seconds = 1});
  for (const int id : {1, 2, 3, 4}) EXPECT_DOUBLE_EQ(traffic.EndOf(id), 101);
}

TEST(Traffic, LetsOthersPassACopyThatWaits) {
  Traffic traffic = Idle();
  traffic.Add({.id = 1, .route = kWithinGpu, .seconds = 5});
  traffic.Add({.id = 2, .after = 1, .route = kToHost, .seconds = 1});
  traffic.Add({.id = 3, .route = kToHost, .seconds = 2});
  EXPECT_DOUBLE_EQ(traffic.EndOf(3), 102);
  EXPECT_DOUBLE_EQ(traffic.EndOf(2), 106);
}

TEST(Traffic, SavesNothingUpWhileIdle) {
  Traffic traffic = Idle();
  traffic.Add({.id = 1, .route = kToGpu, .seconds = 1});
  traffic.RunUntil(200);
  EXPECT_THAT(traffic.copies(), ::testing::IsEmpty());
  traffic.Add({.id = 2, .after = 1, .route = kToGpu, .seconds = 1});
  EXPECT_DOUBLE_EQ(traffic.EndOf(2), 201);
}

}  // namespace
}  // namespace commpool::sim
