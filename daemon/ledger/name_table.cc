#include "daemon/ledger/name_table.h"

#include <algorithm>
#include <utility>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

// What is wrong with opening a lease of this kind in this mode; null if nothing is.
const char* Mismatch(Kind kind, OpenMode mode) {
  if ((kind == Kind::kHandoff) != (mode == OpenMode::kReceive)) {
    if (kind == Kind::kVersion) return "it is published in versions, not handed off: fetch it";
    return kind == Kind::kHandoff ? "it is a hand-off: receive it"
                                  : "it is a buffer, not a hand-off: open it";
  }
  if (mode == OpenMode::kFetch && kind != Kind::kVersion) {
    return "it is a buffer, which has no versions: open it";
  }
  if (mode == OpenMode::kAttach && kind != Kind::kManual) {
    return "only a lease from AcquireLease can be attached: open it";
  }
  return nullptr;
}

bool IsTooOld(const Lease& lease, const Lease& request) {
  return request.version && lease.version && lease.version->number <= request.version->number;
}

// "job rollout (pid 4121)", or "pid 4121". REQUIRES: the lease has a holder.
std::string WriterOf(const Lease& lease) {
  const std::string pid = Cat("pid ", lease.holder->pid);
  return lease.group.job.empty() ? pid : Cat("job ", Printable(lease.group.job), " (", pid, ")");
}

}  // namespace

std::string Quoted(const Name& name) {
  return Quoted(name.text) + (name.space.empty() ? "" : " in namespace " + Quoted(name.space));
}

Lease* NameTable::Find(Name name) const {
  for (const std::string& owner : context_.policy.OwnersSeenBy(std::string(name.tenant))) {
    name.tenant = owner;
    if (const auto found = names_.find(name); found != names_.end()) return found->second;
  }
  return nullptr;
}

Lease* NameTable::FindGranted(const Name& name) const {
  Lease* lease = Find(name);
  return lease != nullptr && lease->granted() ? lease : nullptr;
}

void NameTable::CheckIsFree(const Name& name, Kind kind, const std::string& job) const {
  const Lease* lease = name.text.empty() ? nullptr : Find(name);
  if (lease == nullptr) return;
  if (kind == Kind::kVersion && lease->kind == kind && lease->tenant == name.tenant) return;
  throw Failure(Code::kAlreadyExists, "tenant ", Printable(lease->tenant),
                " already has a lease named ", Quoted(name), " on ",
                context_.pool(name.pool).spec().name, ": lease ", Number(lease->id),
                lease->holder ? Cat(", of ", WriterOf(*lease)) : "", ". Unlink it, or choose ",
                "another name or namespace", job.empty() ? "" : " for job ", Printable(job), ".");
}

// A writer holds its latest version for as long as it lives.
std::optional<std::string> NameTable::DescribeRival(const Lease& draft) const {
  const Lease* latest = FindGranted(draft.full_name());
  if (latest == nullptr || !latest->version) return std::nullopt;
  const auto writer = std::ranges::find_if(
      latest->holds, [&](const Hold& hold) { return latest->IsWriters(hold); });
  if (writer == latest->holds.end()) return std::nullopt;
  const bool same_process =
      draft.IsWriters(*writer) || (writer->pid != 0 && writer->pid == draft.holder->pid);
  if (latest->group.job == draft.group.job && (same_process || !draft.group.job.empty())) {
    return std::nullopt;
  }
  return Cat(WriterOf(draft), " publishes ", Quoted(draft.full_name()), " on ",
             context_.PoolOf(draft).spec().name, ", and so does ", WriterOf(*latest),
             ", which is still running. A reader gets whichever came last. Give each run its own ",
             "COMMPOOL_NAMESPACE.");
}

void NameTable::Link(Lease& lease) {
  lease.linked = !lease.name.empty() && names_.emplace(lease.full_name(), &lease).second;
}

void NameTable::Drop(Lease& lease, std::string_view why) {
  if (!std::exchange(lease.linked, false)) return;
  for (const auto& [id, mode] : Openers(lease.full_name())) {
    const Lease request = waiters_.all().at(id).request;
    if (lease.version || Find(request.full_name()) != &lease) continue;
    StopOpening(id);
    RefuseOpen(request, Code::kUnavailable, why);
  }
  names_.erase(lease.full_name());
  WakeOpeners(lease.full_name());
}

void NameTable::Forget(const Lease& request) {
  if (!request.linked) return;
  names_.erase(request.full_name());
  WakeOpeners(request.full_name());  // It may have hidden another tenant's.
}

LeaseId NameTable::Open(OpenRequest open) {
  const SessionTable::Session& session = sessions_.at(open.session);
  const Lease request{.id = context_.NewId(),
                      .pool = open.pool,
                      .tenant = session.process.tenant,
                      .holder = Holder{open.session, session.process.pid},
                      .name = std::move(open.name),
                      .space = std::move(open.space),
                      .version = open.newer_than};
  if (TryOpen(request, open.mode)) return request.id;

  // After a restart, a holder is about to hand its slab back.
  const Lease* lease = FindGranted(request.full_name());
  if (lease != nullptr && !lease->has_slab && !IsTooOld(*lease, request))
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

void NameTable::WakeOpeners(const Name& name) {
  for (const auto& [id, mode] : Openers(name)) {
    if (TryOpen(waiters_.all().at(id).request, mode)) StopOpening(id);
  }
}

std::vector<Holder> NameTable::ReadersOf(const Lease& request) const {
  std::vector<Holder> readers;
  if (!request.linked) return readers;
  for (const auto& [id, mode] : Openers(request.full_name())) {
    const Lease& open = waiters_.all().at(id).request;
    if (Find(open.full_name()) == &request) readers.push_back(*open.holder);
  }
  return readers;
}

std::string NameTable::Explain(const Lease& request) const {
  const Lease* lease = FindGranted(request.full_name());
  if (lease == nullptr) {
    return Cat("tenant ", Printable(request.tenant), " has published nothing of that name",
               request.space.empty() ? "" : " in namespace " + Quoted(request.space));
  }
  if (IsTooOld(*lease, request)) {
    return Cat("its latest version is ", lease->version.value().number,
               ", which is not newer than ", request.version.value().number);
  }
  if (lease->published)
    return "the daemon has restarted, and no holder has reconnected and handed its slab back yet";
  return Cat("its writer (pid ", lease->holder->pid, ") has not published it");
}

// Answers the request, unless it has to wait.
bool NameTable::TryOpen(const Lease& request, OpenMode mode) {
  Lease* found = FindGranted(request.full_name());
  if (found == nullptr) return false;
  if (const char* mismatch = Mismatch(found->kind, mode)) {
    RefuseOpen(request, Code::kFailedPrecondition, mismatch);
    return true;
  }
  if (!found->published || !found->has_slab || IsTooOld(*found, request)) return false;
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

std::map<LeaseId, OpenMode> NameTable::Openers(const Name& name) const {
  std::map<LeaseId, OpenMode> found;
  for (auto it = openers_.lower_bound({name.pool, name.text, {}}); it != openers_.end(); ++it) {
    const auto& [its_pool, its_name, id] = it->first;
    if (its_pool != name.pool || its_name != name.text) break;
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
