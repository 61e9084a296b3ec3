#include "daemon/ledger/name_table.h"

#include <algorithm>
#include <utility>

#include "daemon/base/text.h"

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

Lease* NameTable::Find(PoolId pool, const std::string& tenant, const std::string& name) const {
  for (const std::string& owner : context_.policy.NamespacesOf(tenant)) {
    if (const auto found = names_.find({pool, owner, name}); found != names_.end())
      return found->second;
  }
  return nullptr;
}

Lease* NameTable::FindGranted(PoolId pool, const std::string& tenant,
                              const std::string& name) const {
  Lease* lease = Find(pool, tenant, name);
  return lease != nullptr && lease->granted() ? lease : nullptr;
}

void NameTable::CheckIsFree(PoolId pool_id, const std::string& tenant,
                            const std::string& name) const {
  const Lease* lease = name.empty() ? nullptr : Find(pool_id, tenant, name);
  if (lease == nullptr) return;
  throw Failure(Code::kAlreadyExists, "tenant ", Printable(lease->tenant),
                " already has a lease named ", Quoted(name), " on ",
                context_.pool(pool_id).spec().name, ": lease ", Number(lease->id),
                lease->holder ? Cat(", of pid ", lease->holder->pid) : "",
                ". Unlink it, or choose another name.");
}

void NameTable::Link(Lease& lease) {
  lease.linked = !lease.name.empty() &&
                 names_.emplace(Key{lease.pool, lease.tenant, lease.name}, &lease).second;
}

void NameTable::Drop(Lease& lease, std::string_view why) {
  if (!std::exchange(lease.linked, false)) return;
  for (const auto& [id, mode] : Openers(lease.pool, lease.name)) {
    const Lease request = waiters_.all().at(id).request;
    if (Find(request.pool, request.tenant, request.name) != &lease) continue;
    StopOpening(id);
    RefuseOpen(request, Code::kUnavailable, why);
  }
  names_.erase({lease.pool, lease.tenant, lease.name});
  WakeOpeners(lease.pool, lease.name);
}

void NameTable::Forget(const Lease& request) {
  if (!request.linked) return;
  names_.erase({request.pool, request.tenant, request.name});
  WakeOpeners(request.pool, request.name);  // It may have hidden another tenant's.
}

LeaseId NameTable::Open(OpenRequest open) {
  const SessionTable::Session& session = sessions_.at(open.session);
  const Lease request{.id = context_.NewId(),
                      .pool = open.pool,
                      .tenant = session.process.tenant,
                      .holder = Holder{open.session, session.process.pid},
                      .name = std::move(open.name)};
  if (TryOpen(request, open.mode)) return request.id;

  // After a restart, a holder is about to hand its slab back.
  const Lease* lease = FindGranted(request.pool, request.tenant, request.name);
  if (lease != nullptr && !lease->has_slab)
    open.timeout = std::max(open.timeout, context_.lease_ttl);
  std::optional<Failure> refusal = context_.tenants.Refusal(request.tenant, Tenants::kWaiter);
  if (open.timeout <= Duration::zero()) {
    refusal = Failure(Code::kNotFound, Explain(request), ". Pass timeout= to wait for it.");
  }
  if (refusal) {
    RefuseOpen(request, refusal->code(), refusal->what());
  } else {
    waiters_.Add(request, open.timeout);
    sessions_.AddRequest(request);
    openers_.emplace(std::tuple(request.pool, request.name, request.id), open.mode);
  }
  return request.id;
}

void NameTable::Withdraw(LeaseId id, const Failure& why) {
  StopOpening(id);
  context_.effects.emplace_back(Refusal{id, why});
}

void NameTable::WakeOpeners(PoolId pool, const std::string& name) {
  for (const auto& [id, mode] : Openers(pool, name)) {
    if (TryOpen(waiters_.all().at(id).request, mode)) StopOpening(id);
  }
}

std::vector<Holder> NameTable::ReadersOf(const Lease& request) const {
  std::vector<Holder> readers;
  if (!request.linked) return readers;
  for (const auto& [id, mode] : Openers(request.pool, request.name)) {
    const Lease& open = waiters_.all().at(id).request;
    if (Find(open.pool, open.tenant, open.name) == &request) readers.push_back(*open.holder);
  }
  return readers;
}

std::string NameTable::Explain(const Lease& request) const {
  const Lease* lease = FindGranted(request.pool, request.tenant, request.name);
  if (lease == nullptr) {
    return Cat("tenant ", Printable(request.tenant), " has published nothing of that name");
  }
  if (lease->published) return "no holder has handed its slab back since the daemon restarted";
  return Cat("its writer (pid ", lease->holder->pid, ") has not published it");
}

// Answers the request, unless it has to wait.
bool NameTable::TryOpen(const Lease& request, OpenMode mode) {
  Lease* found = FindGranted(request.pool, request.tenant, request.name);
  if (found == nullptr) return false;
  if (const char* mismatch = Mismatch(found->kind, mode)) {
    RefuseOpen(request, Code::kFailedPrecondition, mismatch);
    return true;
  }
  if (!found->published || !found->has_slab) return false;
  if (const auto refusal = context_.tenants.Refusal(request.tenant, Tenants::kOpened)) {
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
  Lease& lease = *found;
  lease.tainted |= lease.tenant != request.tenant;  // A mapping cannot be taken back.
  sessions_.AddHold(lease, request.holder->session);
  context_.effects.emplace_back(Opened{request.id, lease});
  sessions_.UpdateState(lease, Cause::kResumed);
  return true;
}

void NameTable::RefuseOpen(const Lease& request, Code code, std::string_view why) {
  context_.effects.emplace_back(
      Refusal{request.id, Failure(code, "cannot open ", Quoted(request.name), " on ",
                                  context_.PoolOf(request).spec().name, ": ", why)});
}

std::map<LeaseId, OpenMode> NameTable::Openers(PoolId pool, const std::string& name) const {
  std::map<LeaseId, OpenMode> found;
  for (auto it = openers_.lower_bound({pool, name, LeaseId{}}); it != openers_.end(); ++it) {
    const auto& [its_pool, its_name, id] = it->first;
    if (its_pool != pool || its_name != name) break;
    found.emplace(id, it->second);
  }
  return found;
}

void NameTable::StopOpening(LeaseId id) {
  const Lease& request = waiters_.all().at(id).request;
  openers_.erase({request.pool, request.name, id});
  sessions_.RemoveRequest(request);
  waiters_.Remove(id);
}

}  // namespace commpool::daemon
