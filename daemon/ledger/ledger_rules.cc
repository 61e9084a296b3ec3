// Changes of the rules, and what they mean for those who are waiting.
#include "daemon/base/text.h"
#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

void Ledger::Configure(const LedgerOptions& options) {
  lease_ttl_ = options.lease_ttl;
  if (std::exchange(warm_for_, options.warm_for) > options.warm_for) {
    for (Pool& pool : pools_) pool.FreeWarmSlabs();
  }
  tenants_.limits = options.limits;
  policy_.configured = options.rules;
  for (std::size_t i = 0; i < pools_.size(); ++i) pools_[i].SetLimit(options.pools.at(i).limit);
  ApplyRules();
}

void Ledger::SetQuota(PoolId pool_id, const std::string& tenant, std::optional<Bytes> quota) {
  const Rules::QuotaKey key = Rules::KeyOf(pool(pool_id).spec().name, tenant);
  if (quota) {
    if (*quota > 0) CheckSize(*quota);
    policy_.live.quotas[key] = *quota;
  } else if (policy_.live.quotas.erase(key) == 0) {
    if (policy_.configured.quotas.contains(key)) {
      throw Failure(Code::kFailedPrecondition, "the quota of ", tenant, " on ", key.first,
                    " is from the config file: remove it there, and reload");
    }
    throw Failure(Code::kNotFound, "tenant ", tenant, " has no quota on ", key.first);
  }
  ApplyRules();
}

void Ledger::SetShare(const std::string& one, const std::string& other, bool shared) {
  const Rules::Share share = Rules::ShareOf(one, other);
  if (shared) {
    policy_.live.shares.insert(share);
  } else if (policy_.configured.shares.contains(share)) {
    throw Failure(Code::kFailedPrecondition, one, " and ", other,
                  " share names by the config file: remove that there, and reload");
  } else if (policy_.live.shares.erase(share) == 0) {
    throw Failure(Code::kNotFound, one, " and ", other, " do not share names");
  }
  ApplyRules();
}

void Ledger::SetState(PoolId pool_id, PoolState state) {
  Pool& drained = pools_.at(Number(pool_id));
  if (state == PoolState::kOpen) {
    policy_.live.states.erase(drained.spec().name);
    return ApplyRules();
  }
  policy_.live.states[drained.spec().name] = std::max(state, policy_.StateOf(drained.spec().name));
  drained.FreeWarmSlabs();
  ApplyRules();
  if (state != PoolState::kClosed) return;

  // Those whose slabs are being made would otherwise be granted, and never revoked.
  std::vector<LeaseId> ids;
  for (const auto& [id, request] : requests_) {
    if (request.pool == pool_id && !queue_.Contains(id)) ids.push_back(id);
  }
  for (const LeaseId id : std::exchange(ids, {})) {
    Withdraw(id, Shut({&requests_.at(id)}).value());
  }
  for (const auto& [id, lease] : leases_) {
    if (lease.pool == pool_id && lease.state != LeaseState::kDraining) ids.push_back(id);
  }
  for (const LeaseId id : ids) Revoke(id);
  Schedule();
}

void Ledger::ApplyRules() {
  effects_.emplace_back(NewRules{});
  for (const auto& [id, waiter] : std::map(waiters_)) {
    if (queue_.Contains(id)) {
      RefuseIfUnsatisfiable(id);
    } else if (waiters_.contains(id)) {
      WakeOpeners(waiter.request.pool, waiter.request.name);
    }
  }
  queue_.Reconsider();
  Schedule();
}

}  // namespace commpool::daemon
