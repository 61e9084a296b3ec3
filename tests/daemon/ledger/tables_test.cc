// The ledger's lowest tables, each by itself.
#include <gtest/gtest.h>

#include "daemon/ledger/name_table.h"

namespace commpool::daemon {
namespace {

class Tables : public ::testing::Test {
 protected:
  Tables() {
    context_.lease_ttl = std::chrono::seconds(10);
    context_.pools.emplace_back(PoolId{}, PoolSpec{"host", 1 << 20, 4096}, context_.effects);
  }

  Lease Named(SessionId writer) {
    return {.id = context_.NewId(),
            .kind = Kind::kBuffer,
            .tenant = "uid:1",
            .holder = sessions_.HolderOf(writer),
            .name = "a"};
  }

  Context context_;
  SessionTable sessions_{context_};
  WaitList waiters_{context_};
  NameTable names_{context_, sessions_, waiters_};
};

TEST_F(Tables, ASessionListsExactlyWhatItHolds) {
  const SessionId session = sessions_.Add({1, "uid:1"});
  Lease lease = Named(session);
  sessions_.AddHold(lease, session);
  sessions_.AddHold(lease, session);
  EXPECT_EQ(sessions_.LeasesOf(session), std::vector{&lease});
  EXPECT_DEATH(sessions_.Remove(session), "leases.empty");
  sessions_.ForgetHold(lease, session);
  EXPECT_THROW(sessions_.HeldBy(session, lease.id), Failure);
  sessions_.Remove(session);
  EXPECT_TRUE(context_.tenants.uses().empty());
}

TEST_F(Tables, AnOpenRequestHasOneDeadline) {
  const Lease request = Named(sessions_.Add({1, "uid:1"}));
  waiters_.Add({request.id, *request.holder, request.full_name(), Time(std::chrono::seconds(1))});
  waiters_.AwaitSlab({request});
  EXPECT_TRUE(waiters_.all().empty());
  context_.now += std::chrono::seconds(2);
  EXPECT_EQ(waiters_.TakeDue(), std::nullopt);
  context_.now += WaitList::kSlabWorkLimit;
  EXPECT_EQ(waiters_.TakeDue(), request.id);
  EXPECT_EQ(waiters_.TakeDue(), std::nullopt);
}

TEST_F(Tables, ANameHasOneLease) {
  const SessionId session = sessions_.Add({1, "uid:1"});
  Lease first = Named(session);
  Lease second = Named(session);
  names_.Link(first, Naming::kLinked);
  names_.Link(second, Naming::kLinked);
  EXPECT_FALSE(second.linked());
  EXPECT_THROW(names_.CheckIsFree({PoolId{}, "uid:1", "a"}, Kind::kBuffer, ""), Failure);
  EXPECT_EQ(names_.FindGranted({PoolId{}, "uid:1", "a"}), nullptr);
  first.slab = SlabId{1};
  EXPECT_EQ(names_.FindGranted({PoolId{}, "uid:1", "a"}), &first);
  names_.Drop(first, "");
  names_.Link(second, Naming::kLinked);
  EXPECT_TRUE(second.linked());
}

}  // namespace
}  // namespace commpool::daemon
