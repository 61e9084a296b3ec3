#include <gtest/gtest.h>

#include "common/failure.h"
#include "tests/daemon/ledger/simulation.h"

namespace commpool::daemon {
namespace {

constexpr int kEventsInARun = 5000;
#ifdef NDEBUG
constexpr int kRuns = 200;  // A million events.
#else
constexpr int kRuns = 2;  // Unoptimised and under the sanitizers, an event costs far more.
#endif

// A call, alone if it succeeded and otherwise with the number of the code that it threw.
constexpr const char* kCalls[] = {
    "advance",      "connect",   "connect 3", "heard",      "disconnect", "close",     "lease",
    "lease 1",      "lease 2",   "claim",     "claim 1",    "create",     "create 1",  "create 11",
    "open",         "cancel",    "deposit",   "deposit 2",  "deposit 7",  "register",  "register 2",
    "register 7",   "publish",   "publish 2", "publish 7",  "unlink",     "unlink 2",  "release",
    "release 1",    "release 2", "acquire",   "acquire 11", "renew",      "renew 2",   "renew 7",
    "end",          "end 2",     "end 7",     "revoke",     "revoke 2",   "quota",     "quota 2",
    "share",        "share 1",   "share 2",   "share 7",    "drain",      "configure", "created",
    "failed",       "freed",     "draft",     "draft 1",    "draft 11",   "fetch",     "join",
    "join 2",       "join 3",    "join 7",    "publish 11", "park",       "park 1",    "unmap",
    "keep nothing", "resize",    "resize 1",  "resize 2",   "resize 3"};

constexpr const char* kOutcomes[] = {"restart with an fd store",
                                     "restart without one",
                                     "torn record",
                                     "admitted: a party",
                                     "admitted: after a wait",
                                     "admitted: a holder, out of order",
                                     "admitted: as backfill",
                                     "took its place again",
                                     "a top-up gave way",
                                     "admitted: past one at quota",
                                     "admitted: paid for, though over",
                                     "admitted: to a warm slab",
                                     "admitted: to an earlier version's slab",
                                     "a version followed another",
                                     "a version expired",
                                     "no room for two versions",
                                     "opened: a newer version",
                                     "opened: after a wait",
                                     "opened: another tenant's",
                                     "a peer left",
                                     "cancelled",
                                     "closed while creating",
                                     "could never fit",
                                     "its session ended",
                                     "may not wait",
                                     "no such name",
                                     "the driver failed",
                                     "the driver hung",
                                     "the name was taken away",
                                     "the pool is draining",
                                     "the wrong kind",
                                     "timed out",
                                     "too many leases or fds",
                                     "too many opened",
                                     "too many waiters"};

TEST(Simulation, KeepsThePromisesAfterEveryEventAndEndsEmpty) {
  std::set<std::string> seen;
  for (int seed = 0; seed < kRuns; ++seed) ASSERT_NO_THROW(Simulate(seed, kEventsInARun, seen));

  // A run that missed a kind of event would prove less than it seems to. The rarest need a long
  // one.
  if (kRuns * kEventsInARun < 1'000'000) return;
  std::vector<std::string> wanted(std::begin(kCalls), std::end(kCalls));
  wanted.insert(wanted.end(), std::begin(kOutcomes), std::end(kOutcomes));
  for (int cause = 1; cause <= 10; ++cause) wanted.push_back(Cat("cause ", cause));
  for (int state = 1; state <= 5; ++state) wanted.push_back(Cat("state ", state));
  for (int obstacle = 1; obstacle <= 5; ++obstacle) wanted.push_back(Cat("obstacle ", obstacle));
  for (const std::string& what : wanted) EXPECT_TRUE(seen.contains(what)) << "never saw: " << what;
}

}  // namespace
}  // namespace commpool::daemon
