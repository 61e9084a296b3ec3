// The promises about slabs, leases and accounts.
#include <algorithm>

#include "tests/daemon/ledger/ledger_invariants.h"
#include "tests/daemon/ledger/ledger_model.h"

namespace commpool::daemon {

void LedgerModel::Check(const Ledger& ledger, const Effects& effects) {
  // An admission has no effect of its own: the request just leaves the waiters, unrefused.
  for (auto& [id, entry] : entries_) {
    const auto refuses = [&](const Effect& effect) {
      return std::holds_alternative<Refusal>(effect) && std::get<Refusal>(effect).lease == id;
    };
    if (entry.stage == Stage::kWaiting && !ledger.waiters().contains(id) &&
        std::ranges::none_of(effects, refuses)) {
      entry.stage = Stage::kAdmitted;
      entry.now.admitted = true;
      entry.deadline = now_ + Ledger::kSlabWorkLimit;
    }
    // One who finds a lease whose slab a restart has lost gives its holders a TTL to hand it back.
    if (entry.stage == Stage::kOpening && entry.now.fresh && ledger.waiters().contains(id)) {
      const auto lost = [&](LeaseId lease) {
        return entries_.at(lease).granted() && !entries_.at(lease).has_slab;
      };
      if (ledger.waiters().at(id).until > entry.deadline &&
          std::ranges::any_of(Meanings(entry.pool, entry.tenant, entry.name), lost)) {
        entry.deadline = now_ + options_.lease_ttl;
      }
    }
  }
  for (const Effect& effect : effects) std::visit([&](const auto& what) { Observe(what); }, effect);
  Require(done_.empty(), "a request that needs no room was not answered");
  CheckRequests(ledger);

  std::erase_if(entries_, [](const auto& entry) { return entry.second.now.over; });
  for (auto& [id, entry] : entries_) entry.now = {};
  opened_ = 0;
  CheckLeases(ledger);
  for (std::size_t i = 0; i < options_.pools.size(); ++i) CheckPool(PoolId{i}, ledger);
  CheckTenants(ledger);
}

bool LedgerModel::Suits(const Entry& lease, OpenMode mode) {
  switch (mode) {
    case OpenMode::kRead:
      return lease.kind != Kind::kHandoff;
    case OpenMode::kAttach:
      return lease.kind == Kind::kManual;
    case OpenMode::kReceive:
      return lease.kind == Kind::kHandoff;
    case OpenMode::kFetch:
      return lease.kind == Kind::kVersion;
  }
  return false;
}

LedgerModel::Entry& LedgerModel::Unanswered(LeaseId id) {
  const auto found = entries_.find(id);
  Require(found != entries_.end() && !found->second.granted() && !found->second.now.over,
          "request ", Number(id), " was answered twice, or never made");
  return found->second;
}

void LedgerModel::Observe(const CreateSlab& create) {
  const Entry& request = Unanswered(LeaseId{Number(create.slab)});
  Require(request.stage == Stage::kAdmitted && request.origin == Origin::kDaemon &&
              request.pool == create.pool && request.size == create.size &&
              !slabs_.contains(create.slab),
          "nobody needs slab ", Number(create.slab));
  slabs_[create.slab] = {Slab::Stage::kCreating, create.pool, create.size, request.tenant};
}

void LedgerModel::Observe(const FreeSlab& free) {
  Slab& slab = slabs_.at(free.slab);
  Require(slab.pool == free.pool && slab.stage != Slab::Stage::kCreating &&
              slab.stage != Slab::Stage::kFreeing,
          "slab ", Number(free.slab), " is freed twice, or before it exists");
  Require(slab.mappers.empty(), "slab ", Number(free.slab), " is freed while it is mapped");
  for (const auto& [id, lease] : entries_) {
    Require(!lease.granted() || lease.slab != free.slab || lease.now.over || Abandoned(lease),
            "the slab of lease ", Number(id), " is taken from the living");
  }
  slab.stage = Slab::Stage::kFreeing;
}

void LedgerModel::Observe(const Event& event) {
  const LeaseId id = event.lease.id;
  if (event.cause == Cause::kGranted) ObserveGrant(event.lease, Unanswered(id));
  Entry& lease = entries_.at(id);
  Require(lease.granted() && !lease.now.over, "an event is of lease ", Number(id),
          ", which is not");
  lease.told = event.lease.state;
  lease.told_size = event.lease.size;
  if (lease.told != LeaseState::kReleased) return;
  Require(Abandoned(lease), "lease ", Number(id), " is taken from the living");
  lease.now.over = true;
  if (lease.kind == Kind::kClaim) return;
  Slab& slab = slabs_.at(lease.slab);
  if (slab.stage == Slab::Stage::kFreeing) return;
  slab.stage = Slab::Stage::kWarm;
  slab.spoiled = lease.spoiled || lease.origin != Origin::kDaemon;
  slab.use = UseOf(lease);
  slab.warm_until = now_ + (lease.version ? lease.ttl : options_.warm_for);
  if (lease.kind == Kind::kParked) slab.warm_until = Time::max();
}

void LedgerModel::ObserveGrant(const Lease& lease, Entry& entry) {
  const std::uint64_t id = Number(lease.id);
  Require(entry.stage == Stage::kAdmitted, "request ", id, " was granted while it waits");
  entry.stage = Stage::kHeld;
  entry.slab = lease.slab;
  entry.has_slab = entry.origin == Origin::kDaemon;
  if (entry.asker) {
    Require(sessions_.contains(*entry.asker), "lease ", id, " was granted to the dead");
    if (!RankHolds(entry)) {
      rank_since_[{*entry.asker, entry.pool, entry.group, entry.rank}] = entry.since;
    }
    entry.holds[*entry.asker] = 1;
  } else {
    entry.published = true;
    entry.deadline = now_ + entry.ttl;
  }
  if (entry.kind == Kind::kClaim) return;
  if (entry.origin == Origin::kClient) {
    Require(!slabs_.contains(lease.slab), "lease ", id, " has a slab that its client did not make");
    slabs_[lease.slab] = {Slab::Stage::kNew, entry.pool, entry.size, entry.tenant};
  }
  Slab& slab = slabs_.at(lease.slab);
  const bool warm = slab.stage == Slab::Stage::kWarm;
  Require(warm || slab.stage == Slab::Stage::kNew, "lease ", id, " has a slab that is in use");
  Require(slab.tenant == entry.tenant && (entry.asker || !warm), "lease ", id,
          " has the slab of another tenant");
  Require(slab.pool == entry.pool && slab.size == entry.size, "lease ", id, " has the wrong slab");
  Require(!warm || (!slab.spoiled && slab.use == UseOf(entry)), "lease ", id,
          " has a slab that others may still have");
  if (warm)
    seen_.insert(entry.version ? "admitted: to an earlier version's slab"
                               : "admitted: to a warm slab");
  if (entry.asker) Map(entry, *entry.asker);
  slab.stage = Slab::Stage::kLeased;
}

void LedgerModel::Observe(const Opened& opened) {
  Entry& request = Unanswered(opened.request);
  Entry& lease = entries_.at(opened.lease.id);
  const bool openable = lease.linked && lease.published && lease.has_slab;
  Require(request.stage == Stage::kOpening && (openable || lease.now.was_openable) &&
              !lease.now.over && lease.pool == request.pool && lease.name == request.name &&
              Sees(request.tenant, lease.tenant) && Suits(lease, request.mode) &&
              !lease.TooOldFor(request),
          "request ", Number(opened.request), " has opened what it may not");
  if (request.tenant != lease.tenant) {
    const std::vector<LeaseId> ids = Meanings(request.pool, request.tenant, request.name);
    Require(ids.empty() || entries_.at(ids[0]).tenant != request.tenant ||
                !entries_.at(ids[0]).granted(),
            "request ", Number(opened.request), " got another tenant's lease before its own");
    lease.spoiled = true;
    seen_.insert("opened: another tenant's");
  }
  if (!request.now.fresh)
    seen_.insert(request.version && lease.version ? "opened: a newer version"
                                                  : "opened: after a wait");
  request.now.over = true;
  ++opened_;
  if (sessions_.contains(*request.asker)) {
    ++lease.holds[*request.asker];
  } else {
    lease.spoiled = true;
  }
}

void LedgerModel::Observe(const Done& done) {
  Require(done_.erase(done.request) == 1, "request ", Number(done.request), " got nothing");
}

void LedgerModel::Observe(const Refusal& refusal) {
  Moment& now = Unanswered(refusal.lease).now;
  now.over = true;
  now.refused = refusal.why.code();
}

void LedgerModel::CheckLeases(const Ledger& ledger) const {
  std::size_t leases = 0;
  for (const auto& [id, entry] : entries_) {
    if (!entry.granted()) continue;
    ++leases;
    Require(!Abandoned(entry), "lease ", Number(id), " has not come back from the dead");
    Require(ledger.leases().contains(id), "lease ", Number(id), " has vanished");
    const Lease& lease = ledger.leases().at(id);
    const auto speaks = [&](const auto& hold) {
      return now_ < sessions_.at(hold.first).silent_from;
    };
    LeaseState state = LeaseState::kExpired;
    if (entry.timed() || std::ranges::any_of(entry.holds, speaks)) state = LeaseState::kActive;
    if (entry.revoked) state = LeaseState::kRevoked;
    if (entry.stage == Stage::kDraining) state = LeaseState::kDraining;
    Require(lease.state == state && entry.told == state, "lease ", Number(id), " is in state ",
            Number(lease.state), ", is told as ", Number(entry.told), " and should be ",
            Number(state));
    Require(Number(lease.place) == entry.since, "lease ", Number(id), " has the wrong place");
    Require(entry.told_size == lease.size, "the events give lease ", Number(id), " another size");
    const auto agrees = [&](const Hold& hold) {
      return entry.holds.contains(hold.session) && entry.holds.at(hold.session) == hold.count &&
             ledger.sessions().at(hold.session).revoked.contains(id) == entry.revoked;
    };
    Require(lease.holds.size() == entry.holds.size() && std::ranges::all_of(lease.holds, agrees),
            "lease ", Number(id), " has the wrong holds");
    Require(
        lease.size == entry.size && lease.pool == entry.pool && lease.kind == entry.kind &&
            lease.tenant == entry.tenant && lease.slab == entry.slab &&
            lease.has_slab == entry.has_slab &&
            (lease.linked() && !lease.name.empty()) == entry.linked &&
            lease.published() == entry.published && lease.draft() == entry.draft &&
            lease.name == entry.name &&
            (lease.version ? std::optional(lease.version->number) : std::nullopt) == entry.version,
        "lease ", Number(id), " is not as it should be");
  }
  Require(leases == ledger.leases().size() && sessions_.size() == ledger.sessions().size(),
          "the ledger has a lease or a session too many");
}

void LedgerModel::CheckPool(PoolId pool, const Ledger& ledger) {
  PoolUsage sum{};
  bool freeing = false;
  const Mappings& mappings = ledger.pool(pool).mappings();
  for (auto& [id, slab] : slabs_) {
    if (slab.pool != pool) continue;
    Require(mappings.Has(id) == !slab.mappers.empty(), "slab ", Number(id),
            " has the wrong mappings");
    // Giving up on a slab that is still mapped has no effect. Its mappers hear of it as news.
    if (mappings.Has(id) &&
        std::ranges::count(mappings.UnwantedOf(*slab.mappers.begin()), id) > 0) {
      Require(slab.stage == Slab::Stage::kWarm || slab.stage == Slab::Stage::kUnwanted, "slab ",
              Number(id), " is taken from the living");
      slab.stage = Slab::Stage::kUnwanted;
    }
    const bool lives_by_mappings = slab.stage == Slab::Stage::kUnwanted ||
                                   (slab.stage == Slab::Stage::kWarm && !slab.use.empty());
    Require(!lives_by_mappings || mappings.Has(id), "slab ", Number(id), " is kept for nobody");
    Require(slab.stage != Slab::Stage::kNew, "slab ", Number(id), " is neither leased nor freed");
    const bool warm = slab.stage == Slab::Stage::kWarm;
    const bool on_gpu = options_.pools[Number(pool)].is_gpu;
    Require(!warm || (now_ < slab.warm_until && !Shut({.pool = pool}) && !on_gpu), "slab ",
            Number(id), " is kept too long");
    Require(!warm || !slab.spoiled, "slab ", Number(id),
            " is kept, though others may still have it");
    const bool wanted =
        slab.stage == Slab::Stage::kLeased ||
        (slab.stage == Slab::Stage::kCreating && entries_.contains(LeaseId{Number(id)}));
    (wanted ? sum.leased : sum.idle) += slab.size;
    freeing |= !wanted && !warm;
  }
  Bytes promised = 0;  // The ledger may have charged these already.
  for (const auto& [id, entry] : entries_) {
    if (entry.pool != pool) continue;
    if (entry.stage == Stage::kDraining) sum.draining += entry.size;
    if (entry.granted() && entry.kind == Kind::kClaim) sum.claimed += entry.size;
    if (entry.stage == Stage::kAdmitted && !slabs_.contains(SlabId{Number(id)})) {
      Require(freeing, "request ", Number(id), " has its room, and nothing is done for it");
      promised += entry.size;
    }
  }
  sum.leased += sum.claimed;
  const PoolUsage usage = ledger.pool(pool).usage();
  Require(usage.leased >= sum.leased && usage.leased <= sum.leased + promised &&
              usage.idle == sum.idle && usage.claimed == sum.claimed &&
              usage.draining == sum.draining,
          "the accounts of ", NameOf(pool), " are not its slabs: ", usage.leased, " leased and ",
          usage.idle, " idle, against ", sum.leased, " and ", sum.idle);
  // A lowered limit takes nothing away, not even a promise.
  const Bytes bytes = usage.leased + usage.idle;
  Require(bytes <= std::max({options_.pools[Number(pool)].limit, sum.leased + promised,
                             std::exchange(bytes_[pool], bytes)}),
          NameOf(pool), " has passed its limit");
}

void LedgerModel::CheckTenants(const Ledger& ledger) {
  const std::map<std::string, TenantUse> uses = Uses();
  const Limits& most = options_.limits;
  Require(uses.size() == ledger.tenants().uses().size(), "a tenant is counted wrongly");
  for (const auto& [tenant, use] : uses) {
    Require(use == ledger.tenants().uses().at(tenant), tenant, " is counted wrongly");
    const TenantUse before = uses_[tenant];
    Require(use.sessions <= std::max(most.sessions, before.sessions) &&
                use.leases <= std::max(most.leases, before.leases) && use.waiters <= most.waiters &&
                use.fds <= std::max(most.fds, before.fds),
            tenant, " has passed one of its limits");
  }
  uses_ = uses;
}

}  // namespace commpool::daemon
