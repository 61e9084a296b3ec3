#include "tests/daemon/ledger/ledger_invariants.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace commpool::daemon {
namespace {

void CheckLease(const Ledger& ledger, const Lease& lease) {
  const std::uint64_t id = Number(lease.id);
  const bool draining = lease.state == LeaseState::kDraining;
  const bool revoked = lease.state == LeaseState::kRevoked;
  Require(id <= ledger.last_lease(), "the id of lease ", id, " will be used again");
  Require(lease.state != LeaseState::kReleased, "lease ", id, " has ended, but is listed");
  Require(draining ? lease.registration != Registration::kNone
                   : !lease.holds.empty() || lease.held_by_ttl(),
          "nothing holds lease ", id, ", or it drains though it was never registered");
  Require(!revoked || lease.naming == Naming::kNone, "revoked lease ", id, " can be opened");
  Require(!lease.held_by_ttl() || ledger.TtlRemaining(lease), "lease ", id, " will never end");
  Require(!lease.is_room() || !lease.has_slab, "claim ", id, " has a slab");
  for (const Hold& hold : lease.holds) {
    const Ledger::Session& session = ledger.sessions().at(hold.session);
    Require(hold.count > 0 && session.leases.at(lease.id) == &lease &&
                session.revoked.contains(lease.id) == revoked,
            "lease ", id, " and its holder disagree");
  }
}

void CheckPool(const Ledger& ledger, PoolId pool) {
  PoolUsage sum{};
  for (const auto& [id, lease] : ledger.leases()) {
    if (lease.pool != pool) continue;
    if (lease.kind != Kind::kPromise) sum.leased += lease.size;
    if (lease.kind == Kind::kParked) sum.parked += lease.size;
    if (lease.state == LeaseState::kDraining) sum.draining += lease.size;
    if (lease.kind == Kind::kClaim) sum.claimed += lease.size;
    ++sum.leases;
  }
  const PoolUsage usage = ledger.pool(pool).usage();
  // Slabs that are being created are charged too.
  Require(usage.leased >= sum.leased && usage.draining == sum.draining &&
              usage.claimed == sum.claimed && usage.parked == sum.parked &&
              usage.leases == sum.leases,
          "the accounts of pool ", Number(pool), " are not the sums of its leases");
}

}  // namespace

void CheckInvariants(const Ledger& ledger) {
  std::set<SlabId> slabs;
  std::set<Name> names;
  for (const auto& [id, lease] : ledger.leases()) {
    CheckLease(ledger, lease);
    Require(slabs.insert(lease.slab).second, "slab ", Number(lease.slab), " is in two leases");
    Require(!lease.linked() || lease.name.empty() || names.insert(lease.full_name()).second,
            "two leases are named ", lease.name);
  }
  for (const auto& [id, session] : ledger.sessions()) {
    for (const auto& [held, lease] : session.leases) {
      Require(std::ranges::count(ledger.leases().at(held).holds, id, &Hold::session) == 1,
              "session ", Number(id), " lists a lease that it does not hold once");
    }
  }
  for (const auto& [id, waiter] : ledger.waiters()) {
    Require(ledger.sessions().at(waiter.holder.session).requests.contains(id) &&
                !ledger.Explain(waiter).empty(),
            "request ", Number(id), " waits for no session, or no reason");
  }
  for (std::size_t i = 0; i < ledger.pools().size(); ++i) CheckPool(ledger, PoolId{i});
  for (const auto& [tenant, use] : ledger.tenants().uses()) {
    Require(std::min({use.sessions, use.leases, use.waiters, use.fds}) >= 0, tenant,
            " has less than nothing");
  }
}

void CheckEmpty(const Ledger& ledger) {
  Require(ledger.leases().empty() && ledger.sessions().empty() && ledger.waiters().empty(),
          "a lease, a session or a waiter is left");
  Require(ledger.tenants().uses().empty(), "something still counts against a tenant");
  for (const Pool& pool : ledger.pools()) {
    const PoolUsage usage = pool.usage();
    Require(usage.leased + usage.draining + usage.claimed + usage.idle + usage.leases == 0 &&
                pool.totals().Describe("").empty() && pool.held() == 0,
            "bytes are left in ", pool.spec().name);
  }
}

}  // namespace commpool::daemon
