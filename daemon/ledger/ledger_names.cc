// Named leases: publishing, opening and unlinking.
#include <algorithm>
#include <utility>

#include "daemon/base/text.h"
#include "daemon/ledger/ledger.h"

namespace commpool::daemon {
namespace {

// What is wrong with opening a lease of this kind in this mode; null if nothing is.
const char* Mismatch(Kind kind, OpenMode mode) {
  if ((kind == Kind::kHandoff) != (mode == OpenMode::kReceive)) {
    return kind == Kind::kHandoff ? "it is a hand-off: receive it"
                                  : "it is a buffer, not a hand-off: open it";
  }
  if (mode == OpenMode::kAttach && kind != Kind::kManual) {
    return "only a lease from AcquireLease can be attached: open it";
  }
  return nullptr;
}

}  // namespace

LeaseId Ledger::Request(OpenRequest open) {
  Session& session = sessions_.at(open.session);
  const Lease request{.id = LeaseId{++last_lease_},
                      .pool = open.pool,
                      .tenant = session.process.tenant,
                      .holder = Holder{open.session, session.process.pid},
                      .name = std::move(open.name)};
  if (TryOpen(request, open.mode)) {
    Schedule();
    return request.id;
  }

  // After a restart, a holder is about to hand its slab back.
  const Lease* lease = FindGranted(request.pool, request.tenant, request.name);
  if (lease != nullptr && !lease->has_slab) open.timeout = std::max(open.timeout, lease_ttl_);
  std::optional<Failure> refusal = tenants_.Refusal(request.tenant, Tenants::kWaiter);
  if (open.timeout <= Duration::zero()) {
    refusal = Failure(Code::kNotFound, ExplainName(request), ". Pass timeout= to wait for it.");
  }
  if (refusal) {
    RefuseOpen(request, refusal->code(), refusal->what());
  } else {
    StartWaiting(request, open.timeout);
    session.requests.insert(request.id);
    openers_.emplace(std::tuple(request.pool, request.name, request.id), open.mode);
    queue_.Reconsider();
    Schedule();
  }
  return request.id;
}

void Ledger::Publish(SessionId session, LeaseId id, bool writable) {
  Lease& lease = HeldBy(session, id);
  if (!lease.named() || !lease.holder || lease.holder->session != session) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  " is not a buffer that this session created");
  }
  if (!lease.linked) {
    throw Failure(Code::kFailedPrecondition, "cannot publish ", Quoted(lease.name),
                  ": it has been unlinked or revoked, or its time to live has passed");
  }
  if (std::exchange(lease.published, true)) return;
  lease.writable = writable;
  if (lease.held_by_ttl()) lease_deadlines_.Set(id, now_ + lease.ttl);
  effects_.emplace_back(LeaseChanged{id});
  UpdateState(lease, Cause::kResumed);
  WakeOpeners(lease.pool, lease.name);
  Schedule();
}

void Ledger::Unlink(SessionId session, PoolId pool_id, const std::string& name,
                    std::optional<LeaseId> only) {
  const Lease* lease = FindGranted(pool_id, sessions_.at(session).process.tenant, name);
  if (lease == nullptr || lease->id != only.value_or(lease->id)) {
    throw Failure(Code::kNotFound, "cannot unlink ", Quoted(name), " on ",
                  pool(pool_id).spec().name, ": there is no buffer of that name");
  }
  EndPublication(leases_.at(lease->id), Cause::kReleased, "it has been unlinked");
  Schedule();
}

std::optional<LeaseId> Ledger::FindName(PoolId pool, const std::string& tenant,
                                        const std::string& name) const {
  for (const std::string& owner : policy_.NamespacesOf(tenant)) {
    if (const auto found = names_.find({pool, owner, name}); found != names_.end()) {
      return found->second;
    }
  }
  return std::nullopt;
}

// Null also while the name is only a request's.
const Lease* Ledger::FindGranted(PoolId pool, const std::string& tenant,
                                 const std::string& name) const {
  const std::optional<LeaseId> id = FindName(pool, tenant, name);
  return id && leases_.contains(*id) ? &leases_.at(*id) : nullptr;
}

void Ledger::CheckNameIsFree(PoolId pool_id, const std::string& tenant,
                             const std::string& name) const {
  const std::optional<LeaseId> id = name.empty() ? std::nullopt : FindName(pool_id, tenant, name);
  if (!id) return;
  const Lease& lease = leases_.contains(*id) ? leases_.at(*id) : requests_.at(*id);
  throw Failure(Code::kAlreadyExists, "tenant ", Printable(lease.tenant),
                " already has a lease named ", Quoted(name), " on ", pool(pool_id).spec().name,
                ": lease ", Number(*id), lease.holder ? Cat(", of pid ", lease.holder->pid) : "",
                ". Unlink it, or choose another name.");
}

std::string Ledger::ExplainName(const Lease& request) const {
  const Lease* lease = FindGranted(request.pool, request.tenant, request.name);
  if (lease == nullptr) {
    return Cat("tenant ", Printable(request.tenant), " has published nothing of that name");
  }
  if (lease->published) return "no holder has handed its slab back since the daemon restarted";
  return Cat("its writer (pid ", lease->holder->pid, ") has not published it");
}

void Ledger::Link(Lease& lease) {
  lease.linked = !lease.name.empty() &&
                 names_.emplace(NameKey{lease.pool, lease.tenant, lease.name}, lease.id).second;
}

// Those who were waiting for this very lease are told `why` it will never come.
void Ledger::DropName(Lease& lease, std::string_view why) {
  lease.published = false;
  lease_deadlines_.Clear(lease.id);
  if (!std::exchange(lease.linked, false)) return;
  for (const auto& [id, mode] : Openers(lease.pool, lease.name)) {
    const Lease request = waiters_.at(id).request;
    if (FindName(request.pool, request.tenant, request.name) != lease.id) continue;
    StopOpening(id);
    RefuseOpen(request, Code::kUnavailable, why);
  }
  names_.erase({lease.pool, lease.tenant, lease.name});
  WakeOpeners(lease.pool, lease.name);
}

void Ledger::EndPublication(Lease& lease, Cause cause, std::string_view why) {
  DropName(lease, why);
  if (lease.holds.empty()) return End(lease, Slab::kMayKeep, cause);
  effects_.emplace_back(LeaseChanged{lease.id});
  UpdateState(lease, cause);
}

// Answers the request, unless it has to wait.
bool Ledger::TryOpen(const Lease& request, OpenMode mode) {
  const Lease* found = FindGranted(request.pool, request.tenant, request.name);
  if (found == nullptr) return false;
  if (const char* mismatch = Mismatch(found->kind, mode)) {
    RefuseOpen(request, Code::kFailedPrecondition, mismatch);
    return true;
  }
  if (!found->published || !found->has_slab) return false;
  if (const auto refusal = tenants_.Refusal(request.tenant, Tenants::kOpened)) {
    RefuseOpen(request, refusal->code(), refusal->what());
    return true;
  }
  const auto hold = std::ranges::find(found->holds, request.holder->session, &Hold::session);
  if (hold != found->holds.end() && hold->count >= kMaxOpens) {
    RefuseOpen(
        request, Code::kOutOfMemory,
        Cat("a session may have one buffer open at most ", kMaxOpens, " times. Release some."));
    return true;
  }
  Lease& lease = leases_.at(found->id);
  lease.tainted |= lease.tenant != request.tenant;  // A mapping cannot be taken back.
  AddHold(lease, request.holder->session);
  effects_.emplace_back(Opened{request.id, lease});
  UpdateState(lease, Cause::kResumed);
  return true;
}

void Ledger::RefuseOpen(const Lease& request, Code code, std::string_view why) {
  effects_.emplace_back(
      Refusal{request.id, Failure(code, "cannot open ", Quoted(request.name), " on ",
                                  PoolOf(request).spec().name, ": ", why)});
}

std::map<LeaseId, OpenMode> Ledger::Openers(PoolId pool, const std::string& name) const {
  std::map<LeaseId, OpenMode> found;
  for (auto it = openers_.lower_bound({pool, name, LeaseId{}}); it != openers_.end(); ++it) {
    const auto& [its_pool, its_name, id] = it->first;
    if (its_pool != pool || its_name != name) break;
    found.emplace(id, it->second);
  }
  return found;
}

std::vector<Holder> Ledger::ReadersOf(const Lease& request) const {
  std::vector<Holder> readers;
  if (!request.linked) return readers;
  for (const auto& [id, mode] : Openers(request.pool, request.name)) {
    const Lease& open = waiters_.at(id).request;
    if (FindName(open.pool, open.tenant, open.name) == request.id) readers.push_back(*open.holder);
  }
  return readers;
}

void Ledger::WakeOpeners(PoolId pool, const std::string& name) {
  for (const auto& [id, mode] : Openers(pool, name)) {
    if (TryOpen(waiters_.at(id).request, mode)) StopOpening(id);
  }
}

void Ledger::StopOpening(LeaseId id) {
  const Lease& request = waiters_.at(id).request;
  openers_.erase({request.pool, request.name, id});
  sessions_.at(request.holder->session).requests.erase(id);
  StopWaiting(id);
}

}  // namespace commpool::daemon
