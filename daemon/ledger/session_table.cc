#include "daemon/ledger/session_table.h"

#include <algorithm>
#include <utility>

#include "common/check.h"

namespace commpool::daemon {
namespace {

// As against made by it.
bool IsOpenedBy(const Lease& lease, SessionId session) {
  return lease.named() && (!lease.holder || lease.holder->session != session);
}

}  // namespace

SessionId SessionTable::Add(Process process) {
  const SessionId id{++last_session_};
  context_.tenants.Add(process.tenant, Tenants::kSession);
  sessions_.emplace(id, Session{std::move(process)});
  Heartbeat(id, /*told=*/true);
  sessions_.at(id).heard_at = 0;  // One from the record may have died long ago.
  return id;
}

std::uint64_t SessionTable::LastSeen(SessionId id) const {
  std::uint64_t seen = at(id).heard_at;
  for (const auto& [other, session] : sessions_) {
    seen = std::max(seen, session.process.start_time + 1);
  }
  return seen;
}

void SessionTable::Remove(SessionId id) {
  const Session& session = at(id);
  COMMPOOL_CHECK(session.leases.empty() && session.requests.empty());
  deadlines_.Clear(id);
  context_.tenants.Remove(session.process.tenant, Tenants::kSession);
  sessions_.erase(id);
}

void SessionTable::Heartbeat(SessionId id, bool told) {
  Session& session = sessions_.at(id);
  session.heard_at = context_.uptime;
  if (told) session.told_ttl = context_.lease_ttl;
  SetExpired(id, false, Cause::kResumed);
  deadlines_.Set(id, context_.now + std::max(context_.lease_ttl, session.told_ttl));
}

void SessionTable::Expire(SessionId id, Cause cause) {
  deadlines_.Clear(id);
  SetExpired(id, true, cause);
}

void SessionTable::ExpireSilent() {
  while (const std::optional<SessionId> id = deadlines_.TakeDue(context_.now)) {
    SetExpired(*id, true, Cause::kTtlPassed);
  }
}

void SessionTable::SetExpired(SessionId id, bool expired, Cause cause) {
  if (std::exchange(sessions_.at(id).expired, expired) == expired) return;
  for (Lease* lease : LeasesOf(id)) UpdateState(*lease, cause);
}

void SessionTable::AddRequest(std::optional<Holder> asker, LeaseId id) {
  if (asker) sessions_.at(asker->session).requests.insert(id);
}

void SessionTable::RemoveRequest(std::optional<Holder> asker, LeaseId id) {
  if (asker) sessions_.at(asker->session).requests.erase(id);
}

Lease& SessionTable::HeldBy(SessionId session, LeaseId id) const {
  const auto& held = sessions_.at(session).leases;
  const auto found = held.find(id);
  if (found == held.end()) {
    throw Failure(Code::kNotFound, "this session has no lease ", Number(id),
                  ": it never had, or has released it");
  }
  return *found->second;
}

void SessionTable::CheckReturns(SessionId session, std::span<const SlabReturn> slabs) const {
  std::map<LeaseId, std::uint32_t> returns;
  for (const SlabReturn& slab : slabs) {
    if (++returns[slab.lease] >
        std::ranges::find(HeldBy(session, slab.lease).holds, session, &Hold::session)->count) {
      throw Failure(Code::kInvalidArgument, "lease ", Number(slab.lease), " is given back twice");
    }
  }
}

std::vector<Lease*> SessionTable::LeasesOf(SessionId id) const {
  const Session& session = at(id);
  std::vector<Lease*> leases;
  leases.reserve(session.leases.size());
  for (const auto& [held, lease] : session.leases) leases.push_back(lease);
  std::ranges::sort(leases, {}, &Lease::id);
  return leases;
}

void SessionTable::AddHold(Lease& lease, SessionId id, std::uint32_t count) {
  const auto hold = std::ranges::find(lease.holds, id, &Hold::session);
  if (hold != lease.holds.end()) {
    hold->count += count;
    return;
  }
  COMMPOOL_CHECK(lease.state != LeaseState::kDraining);
  Session& session = sessions_.at(id);
  lease.holds.push_back({HolderOf(id), count});
  session.leases.emplace(lease.id, &lease);
  if (lease.state == LeaseState::kRevoked) session.revoked.insert(lease.id);
  holders_.Add(lease, HolderOf(id));
  if (IsOpenedBy(lease, id)) context_.tenants.Add(session.process.tenant, Tenants::kOpened);
}

void SessionTable::ForgetHold(const Lease& lease, SessionId id) {
  Session& session = sessions_.at(id);
  COMMPOOL_CHECK(session.leases.contains(lease.id), "lease ", Number(lease.id));
  session.leases.erase(lease.id);
  session.revoked.erase(lease.id);
  if (lease.state != LeaseState::kDraining) holders_.Remove(lease, HolderOf(id));
  if (IsOpenedBy(lease, id)) context_.tenants.Remove(session.process.tenant, Tenants::kOpened);
}

void SessionTable::NoteDraining(const Lease& lease, SessionId session) {
  holders_.Remove(lease, HolderOf(session));
  sessions_.at(session).revoked.erase(lease.id);
}

void SessionTable::NoteRevoked(const Lease& lease) {
  for (const Hold& hold : lease.holds) sessions_.at(hold.session).revoked.insert(lease.id);
}

LeaseState SessionTable::StateOf(const Lease& lease) const {
  if (lease.state == LeaseState::kRevoked || lease.state == LeaseState::kDraining)
    return lease.state;
  const auto heard = [this](const Hold& hold) { return !sessions_.at(hold.session).expired; };
  const bool active = lease.held_by_ttl() || std::ranges::any_of(lease.holds, heard);
  return active ? LeaseState::kActive : LeaseState::kExpired;
}

void SessionTable::UpdateState(Lease& lease, Cause cause) {
  const LeaseState state = StateOf(lease);
  if (std::exchange(lease.state, state) != state)
    context_.effects.emplace_back(Event{cause, lease});
}

}  // namespace commpool::daemon
