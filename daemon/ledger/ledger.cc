#include "daemon/ledger/ledger.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <utility>

#include "common/check.h"
#include "daemon/base/text.h"
#include "daemon/ledger/explain.h"
#include "daemon/ledger/restore.h"

namespace commpool::daemon {

Ledger::Ledger(const LedgerOptions& options) {
  for (const PoolSpec& spec : options.pools) {
    context_.pools.emplace_back(PoolId{context_.pools.size()}, spec, context_.effects);
  }
  Configure(options);
}

void Ledger::Advance(Time now) {
  COMMPOOL_DCHECK(now >= context_.now);
  context_.now = now;
  for (Pool& pool : context_.pools) pool.Advance(now);
  sessions_.ExpireSilent();
  leases_.EndExpired();
  // Last, and one at a time, so that no waiter times out on room that has just come free.
  while (const std::optional<LeaseId> id = FindLate()) TimeOut(*id);
}

void Ledger::NoteCard(PoolId pool_id, const CardReading& reading) {
  Pool& gpu = context_.pool(pool_id);
  Card::Leased leased{.all = gpu.usage().leased + gpu.usage().idle};
  for (const auto& [id, lease] : leases()) {
    if (lease.pool == pool_id) leased.Add(lease);
  }
  for (const auto& [id, session] : sessions()) leased.clients.insert(session.process.pid);
  gpu.SetCard(Card(reading, leased));
  if (gpu.card().InTheWayOf({}) == 0) return;
  requests_.Schedule();
  // Only what has just been read is cause enough for a refusal.
  const RoomRequest* stuck = requests_.queue().FindDeadlock();
  if (stuck == nullptr || stuck->lease.pool != pool_id) return;
  const Failure why(
      Code::kOutOfMemory, daemon::Explain(context_, requests_.queue(), stuck->lease),
      ". They in turn wait for the memory that this process holds outside any lease.");
  Withdraw(stuck->lease.id,
           CannotLease(context_, *stuck, why.WithAdvice("Free that, or claim before allocating.")));
}

SessionId Ledger::OpenSession(Process process) {
  if (const auto refusal = context_.tenants.Refusal(process.tenant, Tenants::kSession)) {
    throw Failure(*refusal);
  }
  return sessions_.Add(std::move(process));
}

void Ledger::NoteKeepsNothing(SessionId session) {
  for (Pool& pool : context_.pools) {
    const std::vector<SlabId> mapped = pool.mappings().Of(session);
    if (mapped.empty()) continue;
    std::set<SlabId> held;
    for (const auto& [id, lease] : sessions_.at(session).leases) held.insert(lease->slab);
    for (const SlabId slab : mapped) {
      if (!held.contains(slab)) pool.SlabUnmapped(slab, session);
    }
  }
}

bool Ledger::Disconnect(SessionId id) {
  if (sessions_.at(id).leases.empty()) {
    CloseSession(id, Cause::kDisconnected);
    return false;
  }
  WithdrawAll(id, "the connection ended before the grant");
  sessions_.Expire(id, Cause::kDisconnected);
  return true;
}

void Ledger::CloseSession(SessionId id, Cause cause) {
  WithdrawAll(id, "the session ended before the grant");
  leases_.DropHolds(id, cause);
  NoteKeepsNothing(id);
  sessions_.Remove(id);
}

LeaseId Ledger::Request(OpenRequest open) {
  const LeaseId id = names_.Open(std::move(open));
  if (waiters().contains(id)) requests_.Reconsider();
  return id;
}

void Ledger::Cancel(SessionId session, LeaseId request) {
  if (!sessions_.at(session).requests.contains(request)) return;
  Withdraw(request, Failure(Code::kTimeout, "the wait was cancelled"));
}

void Ledger::Unmap(SessionId session, std::span<const SlabId> slabs) {
  for (Pool& pool : context_.pools) {
    for (const SlabId slab : slabs) pool.SlabUnmapped(slab, session);
  }
}

void Ledger::Configure(const LedgerOptions& options) {
  context_.lease_ttl = options.lease_ttl;
  if (std::exchange(context_.warm_for, options.warm_for) > options.warm_for) {
    for (Pool& pool : context_.pools) pool.FreeWarmSlabs();
  }
  context_.tenants.limits = options.limits;
  context_.policy.configured = options.rules;
  for (std::size_t i = 0; i < context_.pools.size(); ++i)
    context_.pools[i].SetLimit(options.pools.at(i).limit);
  ApplyRules();
}

void Ledger::SetQuota(PoolId pool_id, const std::string& tenant, std::optional<Bytes> quota) {
  const Rules::QuotaKey key = Rules::KeyOf(context_.pool(pool_id).spec().name, tenant);
  if (quota) {
    if (*quota > 0) CheckSize(*quota);
    context_.policy.live.quotas[key] = *quota;
  } else if (context_.policy.live.quotas.erase(key) == 0) {
    if (context_.policy.configured.quotas.contains(key)) {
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
    context_.policy.live.shares.insert(share);
  } else if (context_.policy.configured.shares.contains(share)) {
    throw Failure(Code::kFailedPrecondition, one, " and ", other,
                  " share names by the config file: remove that there, and reload");
  } else if (context_.policy.live.shares.erase(share) == 0) {
    throw Failure(Code::kNotFound, one, " and ", other, " do not share names");
  }
  ApplyRules();
}

void Ledger::SetState(PoolId pool_id, PoolState state) {
  Pool& drained = context_.pools.at(Number(pool_id));
  if (state == PoolState::kOpen) {
    context_.policy.live.states.erase(drained.spec().name);
    return ApplyRules();
  }
  context_.policy.live.states[drained.spec().name] =
      std::max(state, context_.policy.StateOf(drained.spec().name));
  drained.FreeWarmSlabs();
  ApplyRules();
  if (state != PoolState::kClosed) return;

  // Those whose slabs are being made would otherwise be granted, and never revoked.
  requests_.RefuseAdmitted(pool_id);
  std::vector<LeaseId> ids;
  for (const auto& [id, lease] : leases()) {
    if (lease.pool == pool_id && lease.state != LeaseState::kDraining) ids.push_back(id);
  }
  for (const LeaseId id : ids) leases_.Revoke(id);
}

SavedLease Ledger::Save(const Lease& lease) const {
  SavedLease saved{lease, context_.pool(lease.pool).spec().name};
  for (const Hold& hold : lease.holds) {
    saved.holds.push_back({sessions_.at(hold.session).process, hold.count,
                           lease.holder && lease.holder->session == hold.session});
  }
  return saved;
}

std::optional<SavedLease> Ledger::SavePlace(LeaseId request) const {
  const std::optional<RoomRequest> waiter = requests_.PlaceOf(request);
  if (!waiter) return std::nullopt;
  SavedLease saved = Save(waiter->lease);
  saved.priority = waiter->priority;
  return saved;
}

std::vector<SavedLease> Ledger::SaveLine() const {
  std::vector<SavedLease> line;
  for (const LeaseId id : requests_.recorded_places()) {
    if (std::optional<SavedLease> saved = SavePlace(id)) line.push_back(std::move(*saved));
  }
  return line;
}

std::vector<LeaseId> Ledger::Restore(const Accounts& accounts) {
  context_.policy.live = accounts.rules;
  std::vector<LeaseId> left_out = RestoreTables(accounts, context_, sessions_, leases_, requests_);
  // The last daemon may have been killed between recording a drain and its revocations.
  for (std::size_t i = 0; i < context_.pools.size(); ++i) {
    if (context_.policy.StateOf(context_.pools[i].spec().name) != PoolState::kClosed) continue;
    SetState(PoolId{i}, PoolState::kClosed);
  }
  return left_out;
}

PoolId Ledger::FindPool(std::string_view name) const {
  if (name == "cpu") name = "host";
  for (std::size_t i = 0; i < context_.pools.size(); ++i) {
    if (context_.pools[i].spec().name == name) return PoolId{i};
  }
  CheckLabel("the pool's name", name);
  const std::string known = absl::StrJoin(
      context_.pools, ", ", [](std::string* out, const Pool& each) { *out += each.spec().name; });
  if (name.empty()) {
    throw Failure(Code::kInvalidArgument, "no pool was named: this daemon has ", known);
  }
  throw Failure(Code::kNotFound, "no pool ", Quoted(name), ": this daemon has ", known);
}

std::size_t Ledger::WaitingForRoom(PoolId pool) const {
  return std::ranges::count_if(waiters(), [&](const auto& entry) {
    return entry.second.name.pool == pool && requests_.queue().Contains(entry.first);
  });
}

bool Ledger::IsWanted(SessionId session, PoolId pool) const {
  const Holder asker = sessions_.HolderOf(session);
  const bool in_the_way = context_.pool(pool).card().InTheWayFrom(asker.pid) > 0;
  const auto wants = [&](const auto& entry) {
    const Waiter& waiter = entry.second;
    const bool own =
        asker.pid != 0 ? waiter.holder.pid == asker.pid : waiter.holder.session == session;
    if (own || waiter.name.pool != pool || waiter.size == 0) return false;
    const Queue& queue = requests_.queue();
    if (queue.Missing(waiter.id) == 0 && queue.IsDue(waiter.id)) return false;
    if (requests_.Find(waiter.id)->in_vain_until > context_.now) return false;
    if (queue.IsShutOut(waiter.id) && !in_the_way) return false;
    return ObstacleOf(waiter) != Obstacle::kQuota ||
           waiter.name.tenant == sessions_.at(session).process.tenant;
  };
  const auto is_revoked = [&](const auto& entry) {
    const auto& [id, other] = entry;
    const auto here = [&](LeaseId lease) { return leases_.Find(lease).pool == pool; };
    return (id == session || (asker.pid != 0 && other.process.pid == asker.pid)) &&
           std::ranges::any_of(other.revoked, here);
  };
  return sessions_.holders().ProcessHolds(asker, pool) &&
         (std::ranges::any_of(waiters(), wants) || std::ranges::any_of(sessions(), is_revoked));
}

Bytes Ledger::Returning(SessionId session, PoolId pool, Bytes leaving) const {
  const std::string& tenant = sessions_.at(session).process.tenant;
  const Pool& in = context_.pool(pool);
  Bytes size = 0;
  Bytes parked = 0;
  const Queue::Requests first = requests_.queue().FirstIn(pool);
  if (first.empty()) return 0;
  for (const RoomRequest* request : first) {
    if (request->lease.pool != pool) continue;
    size += request->lease.size;
    if (request->gradual && request->lease.tenant == tenant) parked += request->parked;
  }
  // A quota makes no allowance for what is leaving.
  const std::optional<Bytes> quota = context_.policy.QuotaOf(in.spec().name, tenant);
  const bool in_quota = !quota || in.ChargedTo(tenant) + size <= *quota;
  const Bytes limit = in.LimitFor(Queue::Needs(first).front().pids);
  return in_quota && in.WillHaveRoom(size - std::min(size, leaving), limit) ? parked : 0;
}

Obstacle Ledger::ObstacleOf(const Waiter& waiter) const {
  const RoomRequest* request = requests_.Find(waiter.id);
  return request != nullptr ? requests_.queue().ObstacleOf(request->lease) : Obstacle::kName;
}

std::string Ledger::Explain(const Waiter& waiter) const {
  const RoomRequest* request = requests_.Find(waiter.id);
  if (request == nullptr) return names_.Explain(waiter);
  return daemon::Explain(context_, requests_.queue(), request->lease);
}

void Ledger::Withdraw(LeaseId id, const Failure& why) {
  requests_.Find(id) != nullptr ? requests_.Withdraw(id, why) : names_.Withdraw(id, why);
}

void Ledger::WithdrawAll(SessionId session, const char* why) {
  const std::set<LeaseId>& requests = sessions_.at(session).requests;
  while (!requests.empty()) Withdraw(*requests.begin(), Failure(Code::kFailedPrecondition, why));
}

// A request that must time out, although all that can be granted has been.
std::optional<LeaseId> Ledger::FindLate() {
  requests_.Schedule();
  if (const std::optional<LeaseId> id = waiters_.TakeDue()) return id;
  for (const Pool& pool : context_.pools) {
    if (const RoomRequest* request = pool.FindOverdue()) return request->lease.id;
  }
  return std::nullopt;
}

void Ledger::TimeOut(LeaseId id) {
  const auto refuse = [&](const std::string& what, PoolId in, const Failure& why) {
    Withdraw(id, why.Within("timed out waiting for ", what, " on ", pool(in).spec().name, ": "));
  };
  if (requests_.Extend(id)) return;
  const RoomRequest* request = requests_.Find(id);
  if (const auto found = waiters().find(id); found != waiters().end()) {
    const Waiter& waiter = found->second;
    if (request != nullptr && !request->patient) {
      const Failure why(Code::kOutOfMemory, Explain(waiter),
                        ", and what is held lazily has not come.");
      return Withdraw(id,
                      CannotLease(context_, *request, why.WithAdvice("Pass timeout= to wait.")));
    }
    const Failure why(Code::kTimeout, Explain(waiter), ".");
    if (request == nullptr) return refuse(Quoted(waiter.name.text), waiter.name.pool, why);
    return refuse(FormatBytes(request->wanted()), waiter.name.pool,
                  why.WithAdvice(Cat("Wait longer, or ", Remedy(context_, request->lease))));
  }
  const Failure hung(Code::kTimeout, "the memory is granted, but the daemon has been creating ",
                     "or freeing a slab for ", FormatDuration(kSlabWorkLimit),
                     ". The driver may be hung.");
  const PoolId in = request->lease.pool;
  refuse(FormatBytes(request->wanted()), in, pool(in).DescribeStall(*request).value_or(hung));
}

void Ledger::ApplyRules() {
  context_.effects.emplace_back(NewRules{});
  for (const auto& [id, waiter] : std::map(waiters())) {
    if (requests_.queue().Contains(id)) {
      requests_.RefuseIfUnsatisfiable(id);
    } else if (waiters().contains(id)) {
      names_.WakeOpeners(waiter.name);
    }
  }
  requests_.Reconsider();
}

}  // namespace commpool::daemon
