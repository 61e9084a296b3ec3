// What each call means.
#include "tests/daemon/ledger/ledger_model.h"

#include <algorithm>

#include "tests/daemon/ledger/ledger_invariants.h"

namespace commpool::daemon {

using Verdict = LedgerModel::Verdict;

std::vector<LeaseId> LedgerModel::Meanings(PoolId pool, const std::string& tenant,
                                           const std::string& name) const {
  std::vector<LeaseId> found;
  for (const auto& [id, entry] : entries_) {
    if (!entry.linked || entry.now.over || entry.pool != pool || entry.name != name) continue;
    if (entry.tenant == tenant) return {id};
    if (Sees(tenant, entry.tenant)) found.push_back(id);
  }
  return found;
}

void LedgerModel::Advance(Time now) {
  now_ = now;
  if (now >= Time(Ledger::kPlacesKeptFor)) kept_.clear();
  for (const auto& [id, entry] : entries_) {
    if (entry.timed() && entry.deadline <= now) Unpublish(id);
  }
}

Verdict LedgerModel::Open(SessionId id, const Process& process) {
  const TenantUse use = Uses()[process.tenant];
  if (use.sessions >= options_.limits.sessions || use.fds + 2 > options_.limits.fds) {
    return Code::kOutOfMemory;
  }
  sessions_[id].process = process;
  Heartbeat(id);
  return {};
}

void LedgerModel::Disconnect(SessionId id) {
  FailRequests(id);
  sessions_.at(id).silent_from = now_;
  const auto holds = [&](const auto& entry) { return entry.second.holds.contains(id); };
  if (std::ranges::none_of(entries_, holds)) Close(id);
}

void LedgerModel::Close(SessionId id) {
  FailRequests(id);
  for (const auto& [lease, entry] : entries_) {
    while (entry.holds.contains(id)) DropHold(lease, id, /*clean=*/false);
  }
  NoteKeepsNothing(id);
  sessions_.erase(id);
}

Verdict LedgerModel::Request(LeaseId id, const SessionRequest& request) {
  const PoolSpec& pool = options_.pools[Number(request.pool)];
  const std::string& tenant = sessions_.at(request.session).process.tenant;
  Entry entry{.kind = request.kind,
              .pool = request.pool,
              .size = RoundUp(request.size, pool.granularity),
              .tenant = tenant,
              .asker = request.session,
              .group = request.group.id,
              .rank = request.group.rank,
              .origin = request.kind == Kind::kClaim ? Origin::kNone : request.origin,
              .name = request.name,
              .parked_from = request.parked_from,
              .ttl = request.ttl,
              .gang = request.gang,
              .pid = sessions_.at(request.session).process.pid,
              .for_slab = request.for_slab,
              .draft = request.kind == Kind::kVersion};
  if (request.version) entry.version = request.version->number;
  if (request.kind == Kind::kParked) {
    if (!options_.pools[Number(request.parked_from)].is_gpu || request.size < 2 << 20)
      return Code::kInvalidArgument;
    const auto would_do = [&](const auto& each) {
      const Slab& slab = each.second;
      return slab.stage == Slab::Stage::kWarm && slab.tenant == tenant &&
             slab.size == request.size && slab.use == UseOf(entry);
    };
    if (request.only_idle && std::ranges::none_of(slabs_, would_do)) {
      done_.insert(id);
      return {};
    }
  }
  const bool has_ttl = request.kind == Kind::kBuffer || request.kind == Kind::kVersion;
  if ((request.size == 0 && request.gang.size <= 1) ||
      (request.origin == Origin::kClient && !pool.is_gpu) ||
      (has_ttl && request.ttl > options_.limits.ttl)) {
    return Code::kInvalidArgument;
  }
  if (NameIsTaken(entry)) return Code::kAlreadyExists;
  if (const Verdict wrong = MayReturn(request.session, request.trade)) return wrong;
  Entry* claim = request.claim ? Held(request.session, *request.claim) : nullptr;
  if (request.claim && claim == nullptr) return Code::kNotFound;
  if (claim != nullptr && (claim->kind != Kind::kClaim || claim->pool != request.pool)) {
    return Code::kInvalidArgument;
  }

  entry.grows = RankHolds(entry);
  if (entry.grows) {
    entry.since = rank_since_.at({request.session, entry.pool, entry.group, entry.rank});
  } else if (claim != nullptr && claim->size >= entry.size) {
    entry.since = claim->since;
  }
  entry.from_holder =
      ProcessHoldsAnything(entry, entry.pool) ||
      (entry.kind == Kind::kParked && ProcessHoldsAnything(entry, request.parked_from));
  const Bytes before = Charged(entry.pool, &tenant);
  if (claim != nullptr) claim->size -= std::min(claim->size, entry.size);
  for (const auto [lease, unclean] : request.trade) DropHold(lease, request.session, !unclean);
  entry.now.paid = request.gang.size <= 1 && before - Charged(entry.pool, &tenant) >= entry.size;
  Ask(id, entry, RankHolds(entry) && entry.for_slab == 0 ? Duration::zero() : request.timeout);
  return {};
}

Verdict LedgerModel::Request(LeaseId id, const OperatorRequest& request) {
  if (request.size == 0) return Code::kInvalidArgument;
  if (!Meanings(request.pool, request.tenant, request.name).empty()) return Code::kAlreadyExists;
  Ask(id,
      {.kind = Kind::kManual,
       .pool = request.pool,
       .size = RoundUp(request.size, options_.pools[Number(request.pool)].granularity),
       .tenant = request.tenant,
       .name = request.name,
       .ttl = request.ttl,
       .spoiled = true},
      Duration::zero());
  return {};
}

Verdict LedgerModel::Request(LeaseId id, const OpenRequest& request) {
  Entry entry{.stage = Stage::kOpening,
              .pool = request.pool,
              .tenant = sessions_.at(request.session).process.tenant,
              .asker = request.session,
              .name = request.name,
              .mode = request.mode,
              .deadline = now_ + request.timeout,
              .now = {.fresh = true}};
  if (request.newer_than) entry.version = request.newer_than->number;
  Require(entries_.emplace(id, entry).second, "id ", Number(id), " is used twice");
  return {};
}

Verdict LedgerModel::Request(LeaseId id, const ResizeRequest& request) {
  Entry* claim = Held(request.session, request.lease);
  if (claim == nullptr) return Code::kNotFound;
  if (claim->kind != Kind::kClaim || request.size == 0) return Code::kInvalidArgument;
  const Bytes size = RoundUp(request.size, options_.pools[Number(claim->pool)].granularity);
  if (size > claim->size) return request.leaving ? Code::kInvalidArgument : Code::kOutOfMemory;
  claim->size = size;
  done_.insert(id);
  return {};
}

void LedgerModel::Cancel(SessionId session, LeaseId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.granted() || found->second.asker != session) return;
  Fail(found->second, Code::kTimeout, "cancelled");
}

Verdict LedgerModel::Deposit(SessionId session, LeaseId id) {
  Entry* lease = Held(session, id);
  if (lease == nullptr) return Code::kNotFound;
  if (lease->has_slab || !(lease->has_name() || lease->origin == Origin::kClient)) {
    return Code::kFailedPrecondition;
  }
  lease->has_slab = true;
  return {};
}

Verdict LedgerModel::Register(SessionId session, LeaseId id) {
  Entry* lease = Held(session, id);
  if (lease == nullptr) return Code::kNotFound;
  if (lease->kind != Kind::kGroup) return Code::kFailedPrecondition;
  lease->registered = lease->spoiled = true;
  return {};
}

Verdict LedgerModel::Publish(SessionId session, LeaseId id) {
  Entry* lease = Held(session, id);
  if (lease == nullptr) return Code::kNotFound;
  if (lease->asker != session) return Code::kFailedPrecondition;
  if (lease->draft) {
    if (NameIsTaken(*lease)) return Code::kAlreadyExists;
    for (const LeaseId older : Meanings(lease->pool, lease->tenant, lease->name)) {
      Unname(older);
      seen_.insert("a version followed another");
    }
    lease->linked = std::exchange(lease->draft, false);
  }
  if (!lease->linked) return Code::kFailedPrecondition;
  if (!std::exchange(lease->published, true)) lease->deadline = now_ + lease->ttl;
  return {};
}

Verdict LedgerModel::Join(SessionId session, PoolId pool, const std::string& name, LeaseId id) {
  const std::string& tenant = sessions_.at(session).process.tenant;
  if (!entries_.contains(id)) return Code::kNotFound;
  Entry& lease = entries_.at(id);
  if (lease.kind != Kind::kVersion || !lease.draft || !lease.has_slab || lease.pool != pool ||
      lease.name != name || lease.tenant != tenant) {
    return Code::kNotFound;
  }
  if (lease.holds.contains(session)) return Code::kFailedPrecondition;
  if (Uses()[tenant].leases >= options_.limits.leases) return Code::kOutOfMemory;
  lease.holds[session] = 1;
  Map(lease, session);
  return {};
}

void LedgerModel::Unmap(SessionId session, const std::vector<SlabId>& slabs) {
  for (const SlabId slab : slabs) slabs_.at(slab).mappers.erase(session);
}

void LedgerModel::NoteKeepsNothing(SessionId session) {
  for (auto& [id, slab] : slabs_) {
    const auto holds = [&](const auto& each) {
      return each.second.slab == id && each.second.holds.contains(session);
    };
    if (std::ranges::none_of(entries_, holds)) slab.mappers.erase(session);
  }
}

Verdict LedgerModel::Unlink(SessionId session, PoolId pool, const std::string& name,
                            std::optional<LeaseId> only) {
  const std::vector<LeaseId> ids = Meanings(pool, sessions_.at(session).process.tenant, name);
  if (ids.empty() || !entries_.at(ids[0]).granted() || (only && only != ids[0])) {
    return Code::kNotFound;
  }
  Unpublish(ids[0]);
  return {};
}

Verdict LedgerModel::Release(SessionId session, const std::vector<SlabReturn>& slabs) {
  if (const Verdict wrong = MayReturn(session, slabs)) return wrong;
  for (const auto [id, unclean] : slabs) DropHold(id, session, !unclean);
  return {};
}

Verdict LedgerModel::Renew(LeaseId id, std::optional<Duration> ttl) {
  if (const Verdict wrong = NeedsTtl(id)) return wrong;
  Entry& lease = entries_.at(id);
  if (ttl) lease.ttl = *ttl;
  lease.deadline = now_ + lease.ttl;
  return {};
}

Verdict LedgerModel::Release(LeaseId id) {
  if (const Verdict wrong = NeedsTtl(id)) return wrong;
  Unpublish(id);
  return {};
}

Verdict LedgerModel::Revoke(LeaseId id) {
  if (!entries_.contains(id) || !entries_.at(id).granted()) return Code::kNotFound;
  Entry& lease = entries_.at(id);
  if (lease.stage == Stage::kDraining) return Code::kFailedPrecondition;
  lease.revoked = lease.spoiled = true;
  Unname(id);
  return {};
}

void LedgerModel::Configure(const LedgerOptions& options) {
  options_ = options;
  for (auto& [id, slab] : slabs_) {
    if (slab.use.empty()) slab.warm_until = std::min(slab.warm_until, now_ + options.warm_for);
  }
}

Verdict LedgerModel::SetQuota(PoolId pool, const std::string& tenant, std::optional<Bytes> quota) {
  const Rules::QuotaKey key(NameOf(pool), tenant);
  if (quota) {
    live_.quotas[key] = *quota;
  } else if (live_.quotas.erase(key) == 0) {
    return options_.rules.quotas.contains(key) ? Code::kFailedPrecondition : Code::kNotFound;
  }
  return {};
}

Verdict LedgerModel::SetShare(const std::string& one, const std::string& other, bool shared) {
  if (one == other) return Code::kInvalidArgument;
  const Rules::Share share = std::minmax(one, other);
  if (shared) {
    live_.shares.insert(share);
    return {};
  }
  if (options_.rules.shares.contains(share)) return Code::kFailedPrecondition;
  return live_.shares.erase(share) == 0 ? Verdict(Code::kNotFound) : Verdict();
}

void LedgerModel::SetState(PoolId pool, PoolState state) {
  PoolState& was = live_.states[NameOf(pool)];
  if (was != PoolState::kClosed || state != PoolState::kCordoned) was = state;
  if (state != PoolState::kClosed) return;
  for (auto& [id, entry] : entries_) {
    if (entry.pool != pool) continue;
    if (entry.stage == Stage::kAdmitted) Fail(entry, Code::kUnavailable, "closed while creating");
    if (entry.stage == Stage::kHeld) Revoke(id);
  }
}

void LedgerModel::Failed(SlabId id, Code code) {
  slabs_.erase(id);
  const auto request = entries_.find(LeaseId{Number(id)});
  if (request == entries_.end()) return;
  Fail(request->second, code, "the driver failed");
  request->second.now.must_be_answered = code != Code::kOutOfMemory;  // It may try again.
}

void LedgerModel::Rewind(const LedgerModel& before, const std::vector<LeaseId>& ids, bool rules) {
  if (rules) live_ = before.live_;
  sessions_.insert(before.sessions_.begin(), before.sessions_.end());
  for (const LeaseId id : ids) {
    entries_.erase(id);
    if (before.entries_.contains(id)) entries_.emplace(id, before.entries_.at(id));
  }
}

void LedgerModel::Restart(const Ledger& next, const Accounts& accounts, bool fd_store) {
  const std::map<SessionId, Session> old = std::exchange(sessions_, {});
  const auto successor = [&](SessionId id) {
    const Process& process = old.at(id).process;
    for (const auto& [new_id, session] : next.sessions()) {
      if (session.process.token != process.token) continue;
      sessions_[new_id] = {process, Time(options_.lease_ttl)};
      return new_id;
    }
    throw std::logic_error(Cat("the restart has lost the session of pid ", process.pid));
  };
  now_ = {};
  slabs_.clear();
  kept_.clear();
  for (const auto& [id, saved] : accounts.line) {
    const Lease& waiter = saved.lease;
    const auto pool = std::ranges::find(options_.pools, saved.pool, &PoolSpec::name);
    kept_[id] = {.kind = waiter.kind,
                 .pool = PoolId{static_cast<std::size_t>(pool - options_.pools.begin())},
                 .size = waiter.size,
                 .tenant = waiter.tenant,
                 .group = waiter.group.id,
                 .rank = waiter.group.rank,
                 .name = waiter.name,
                 .order = Number(waiter.place),
                 .pid = waiter.holder->pid};
  }
  std::erase_if(entries_, [](const auto& entry) { return !entry.second.granted(); });
  rank_since_.clear();
  // A torn record can have both a version and the one that followed it. The lower id wins.
  for (const auto& [id, lease] : entries_) {
    if (lease.linked && lease.version && Meanings(lease.pool, lease.tenant, lease.name)[0] != id)
      Unname(id);
  }
  for (auto& [id, lease] : entries_) {
    const bool writer_holds = lease.asker && lease.holds.contains(*lease.asker);
    lease.asker = writer_holds ? std::optional(successor(*lease.asker)) : std::nullopt;
    for (const auto& [session, count] : std::exchange(lease.holds, {})) {
      lease.holds[successor(session)] = count;
    }
    if (lease.asker && lease.group != 0) {
      rank_since_.try_emplace({*lease.asker, lease.pool, lease.group, lease.rank}, lease.since);
    }
    lease.has_slab &= fd_store && lease.timed();
    lease.published = lease.timed();
    if (lease.kind == Kind::kHandoff) lease.draft |= std::exchange(lease.linked, false);
    if (lease.holds.empty() && !lease.has_slab) Unname(id);
    lease.deadline = now_ + lease.ttl;
    lease.spoiled = true;
    if (lease.told == LeaseState::kExpired) lease.told = LeaseState::kActive;
    lease.told_size = lease.size;  // A watcher lists the leases again.
    lease.now = {};
    lease.slab = SlabId{Number(id)};
    if (lease.kind == Kind::kClaim) continue;
    slabs_[lease.slab] = {Slab::Stage::kLeased, lease.pool, lease.size, lease.tenant};
  }
  for (std::size_t i = 0; i < options_.pools.size(); ++i) {
    const auto state = live_.states.find(options_.pools[i].name);
    if (state != live_.states.end()) SetState(PoolId{i}, state->second);
    bytes_[PoolId{i}] = kMaxSize;  // Whatever was held is charged, room or not.
  }
  uses_ = Uses();
}

LedgerModel::Entry* LedgerModel::Held(SessionId session, LeaseId id) {
  const auto found = entries_.find(id);
  return found != entries_.end() && found->second.holds.contains(session) ? &found->second
                                                                          : nullptr;
}

Verdict LedgerModel::MayReturn(SessionId session, const std::vector<SlabReturn>& slabs) {
  for (auto slab = slabs.begin(); slab != slabs.end(); ++slab) {
    const Entry* lease = Held(session, slab->lease);
    if (lease == nullptr) return Code::kNotFound;
    if (std::ranges::count(slabs.begin(), slab, slab->lease, &SlabReturn::lease) >=
        lease->holds.at(session)) {
      return Code::kInvalidArgument;
    }
  }
  return {};
}

// Only a tenant's own version gives way to the next.
bool LedgerModel::NameIsTaken(const Entry& wanted) const {
  return std::ranges::any_of(Meanings(wanted.pool, wanted.tenant, wanted.name), [&](LeaseId id) {
    const Entry& has = entries_.at(id);
    return !wanted.version || !has.version || has.tenant != wanted.tenant;
  });
}

std::string LedgerModel::UseOf(const Entry& lease) {
  if (lease.kind == Kind::kParked) return Cat("chunks of pool ", Number(lease.parked_from));
  return lease.kind == Kind::kVersion ? Cat("versions of ", lease.name) : "";
}

void LedgerModel::Map(const Entry& lease, SessionId session) {
  if (!UseOf(lease).empty() && !options_.pools[Number(lease.pool)].is_gpu)
    slabs_.at(lease.slab).mappers.insert(session);
}

// No version follows, so its slab is of no more use.
void LedgerModel::Unpublish(LeaseId id) {
  Entry& lease = entries_.at(id);
  lease.spoiled |= lease.kind == Kind::kVersion;
  if (lease.kind == Kind::kVersion && lease.deadline <= now_) seen_.insert("a version expired");
  Unname(id);
}

Verdict LedgerModel::NeedsTtl(LeaseId id) const {
  if (!entries_.contains(id) || !entries_.at(id).granted()) return Code::kNotFound;
  return entries_.at(id).timed() ? Verdict() : Verdict(Code::kFailedPrecondition);
}

bool LedgerModel::Sees(const std::string& tenant, const std::string& owner) const {
  const Rules::Share share = std::minmax(tenant, owner);
  return tenant == owner || live_.shares.contains(share) || options_.rules.shares.contains(share);
}

bool LedgerModel::ProcessHoldsAnything(const Entry& request, PoolId pool) const {
  const int pid = sessions_.at(*request.asker).process.pid;
  const auto its = [&](const auto& hold) {
    return pid == 0 ? hold.first == request.asker : sessions_.at(hold.first).process.pid == pid;
  };
  return std::ranges::any_of(entries_, [&](const auto& each) {
    return each.second.pool == pool && std::ranges::any_of(each.second.holds, its);
  });
}

bool LedgerModel::RankHolds(const Entry& request) const {
  return request.group != 0 && std::ranges::any_of(entries_, [&](const auto& each) {
           const Entry& lease = each.second;
           return lease.holds.contains(*request.asker) && lease.pool == request.pool &&
                  lease.group == request.group && lease.rank == request.rank;
         });
}

// Whether the session's process has had something since before the waiter came. Towards its own
// process's waiter a session stands alone.
bool LedgerModel::HeldBefore(SessionId session, const Entry& waiter) const {
  if (session == waiter.asker || !sessions_.contains(session)) return false;
  const int pid = sessions_.at(session).process.pid;
  const auto its = [&](const auto& hold) {
    return pid == 0 || pid == waiter.pid ? hold.first == session
                                         : sessions_.at(hold.first).process.pid == pid;
  };
  return std::ranges::any_of(entries_, [&](const auto& each) {
    const Entry& lease = each.second;
    return lease.pool == waiter.pool && lease.since < waiter.order &&
           std::ranges::any_of(lease.holds, its);
  });
}

void LedgerModel::Ask(LeaseId id, Entry request, Duration timeout) {
  request.deadline = now_ + timeout;
  request.linked = !request.name.empty() && !request.draft;
  request.now.fresh = true;
  const auto [place, added] = entries_.emplace(id, std::move(request));
  Require(added, "id ", Number(id), " is used twice");
  Entry& entry = place->second;
  const TenantUse use = Uses()[entry.tenant];
  if (use.leases > options_.limits.leases ||
      (entry.kind != Kind::kClaim && use.fds > options_.limits.fds)) {
    return Fail(entry, Code::kOutOfMemory, "too many leases or fds");
  }
  std::vector<Entry*> gang;
  for (auto& [other_id, other] : entries_) {
    const bool peer = entry.gang.size > 1 && other.stage == Stage::kWaiting && other.order == 0 &&
                      other.group == entry.group && other.gang.ticket == entry.gang.ticket;
    if (peer || other_id == id) gang.push_back(&other);
  }
  if (gang.size() < entry.gang.size) return;
  std::uint64_t order = Number(id);
  const auto identity = [](const Entry& e) {
    return std::tie(e.pid, e.tenant, e.pool, e.kind, e.size, e.name, e.group, e.rank);
  };
  // One that is admitted or refused as it comes never joins the line.
  const bool ahead = entry.grows && !OverLimit({&entry}) && !OverQuota({&entry}, false) &&
                     std::ranges::none_of(Line(/*as_it_was=*/false), [&](const Place& other) {
                       return other.members[0]->order < entry.since &&
                              std::ranges::count(other.members, entry.pool, &Entry::pool) > 0;
                     });
  const bool joins = gang.size() > 1 || !(entry.now.paid || ahead || Shut(entry) ||
                                          NeverFits({&entry}) || NoRoomForTwo(entry));
  for (const auto& [kept_id, kept] : kept_) {
    if (joins && identity(kept) == identity(*gang[0])) order = std::min(order, kept.order);
  }
  if (std::erase_if(kept_, [&](const auto& kept) { return kept.second.order == order; }) > 0) {
    seen_.insert("took its place again");
  }
  for (Entry* member : gang) {
    member->order = order;
    if (member->since == 0 || (!member->grows && !member->now.paid)) member->since = order;
  }
}

void LedgerModel::Fail(Entry& request, Code code, std::string_view why) {
  request.now.may_fail = code;
  request.now.why = why;
  request.now.must_be_answered = true;
}

void LedgerModel::FailRequests(SessionId id) {
  for (auto& [lease, entry] : entries_) {
    if (entry.granted() || entry.asker != id) continue;
    Fail(entry, Code::kFailedPrecondition, "its session ended");
  }
}

void LedgerModel::DropHold(LeaseId id, SessionId session, bool clean) {
  Entry& lease = entries_.at(id);
  lease.spoiled |= !clean;
  if (--lease.holds.at(session) > 0) return;
  lease.holds.erase(session);
  const bool name_was_its = lease.asker == session && !lease.timed();
  if (name_was_its || (lease.holds.empty() && !lease.has_slab)) Unname(id);
  if (lease.registered && !clean) lease.stage = Stage::kDraining;
}

void LedgerModel::Unname(LeaseId id) {
  Entry& lease = entries_.at(id);
  for (auto& [request, opener] : entries_) {
    if (opener.stage == Stage::kOpening && !lease.version &&
        Meanings(opener.pool, opener.tenant, opener.name) == std::vector{id}) {
      opener.now.must_be_answered = true;
    }
  }
  lease.now.unnamed |= lease.linked;
  lease.now.was_openable |= lease.linked && lease.published && lease.has_slab;
  lease.linked = lease.published = lease.draft = false;
}

// Nothing keeps it: no process, no TTL, and no peer that could write to it.
bool LedgerModel::Abandoned(const Entry& lease) const {
  if (lease.stage == Stage::kHeld) return lease.holds.empty() && !lease.timed();
  return lease.stage == Stage::kDraining && std::ranges::none_of(entries_, [&](const auto& each) {
           const Entry& peer = each.second;
           return peer.registered && !peer.holds.empty() && peer.group == lease.group &&
                  peer.tenant == lease.tenant &&
                  (peer.asker != lease.asker || peer.rank != lease.rank);
         });
}

Bytes LedgerModel::Charged(PoolId pool, const std::string* tenant, bool with_refused) const {
  Bytes bytes = 0;
  for (const auto& [id, entry] : entries_) {
    if (entry.pool != pool || entry.stage < Stage::kAdmitted) continue;
    if ((tenant != nullptr && entry.tenant != *tenant) || Abandoned(entry)) continue;
    if (with_refused || !entry.now.refused) bytes += entry.size;
  }
  return bytes;
}

std::map<std::string, TenantUse> LedgerModel::Uses() const {
  std::map<std::string, TenantUse> uses;
  for (const auto& [id, session] : sessions_) {
    TenantUse& use = uses[session.process.tenant];
    ++use.sessions;
    use.fds += 2;
  }
  for (const auto& [id, entry] : entries_) {
    if (Abandoned(entry)) continue;
    TenantUse& use = uses[entry.tenant];
    if (entry.stage <= Stage::kWaiting) ++use.waiters;
    if (entry.stage == Stage::kOpening) continue;
    ++use.leases;
    if (entry.kind != Kind::kClaim) use.fds += entry.has_name() ? 2 : 1;
    for (const auto& [session, count] : entry.holds) {
      if (session != entry.asker) ++uses[sessions_.at(session).process.tenant].leases;
    }
  }
  return uses;
}

}  // namespace commpool::daemon
