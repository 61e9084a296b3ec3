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

// "job rollout (pid 4121)", or "pid 4121". REQUIRES: the lease has a holder.
std::string WriterOf(const Lease& lease) {
  const std::string pid = Cat("pid ", lease.holder->pid);
  return lease.group.job.empty() ? pid : Cat("job ", Printable(lease.group.job), " (", pid, ")");
}

}  // namespace

std::string Quoted(const Name& name) {
  return Quoted(name.text) + (name.space.empty() ? "" : " in namespace " + Quoted(name.space));
}

std::optional<std::string> NameTable::Opener::Objection(const Lease& lease) const {
  if (!lease.version) return std::nullopt;
  const auto latest = [&](const auto&... why) {
    return Cat("its latest version is ", lease.version->number, ", which ", why...);
  };
  const bool same_run = start_time != 0 && start_time < lease.version->writer_seen;
  if (lease.version->run_only && !lease.has_live_writer() && !same_run) {
    return latest("belongs to an earlier run: its writer ended before this process is known to ",
                  "have started, and gave it no ttl");
  }
  if (newer_than && lease.version->number <= newer_than->number) {
    return latest("is not newer than ", newer_than->number);
  }
  if (after != 0 && after == lease.stamp()) return latest("this reader has had already");
  return std::nullopt;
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
                lease->holder ? Cat(", of ", WriterOf(*lease)) : "", ".")
      .WithAdvice(Cat("Unlink it, or choose another name or namespace",
                      job.empty() ? "" : " for job ", Printable(job), "."));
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

// An operator's lease may have no text, and is then in no table.
void NameTable::Link(Lease& lease, Naming naming) {
  const bool free = lease.name.empty() || names_.emplace(lease.full_name(), &lease).second;
  lease.naming = free ? naming : Naming::kNone;
}

void NameTable::Repoint(Lease& lease) {
  if (!lease.name.empty()) names_.at(lease.full_name()) = &lease;
}

void NameTable::Drop(Lease& lease, std::string_view why) {
  if (std::exchange(lease.naming, Naming::kNone) < Naming::kLinked) return;
  for (const Opener& opener : Openers(lease.full_name())) {
    if (lease.version || Find(opener.name) != &lease) continue;
    StopOpening(opener.id);
    RefuseOpen(opener, Failure(Code::kUnavailable, why));
  }
  names_.erase(lease.full_name());
  WakeOpeners(lease.full_name());
}

void NameTable::Forget(const Lease& request) {
  if (!request.linked()) return;
  names_.erase(request.full_name());
  WakeOpeners(request.full_name());  // It may have hidden another tenant's.
}

LeaseId NameTable::Open(OpenRequest open) {
  const Opener opener{
      context_.NewId(),
      sessions_.HolderOf(open.session),
      sessions_.NameOf(open.session, open.pool, std::move(open.name), std::move(open.space)),
      open.mode,
      open.newer_than,
      open.after,
      open.keeps_mapping,
      sessions_.at(open.session).process.start_time};
  if (TryOpen(opener)) return opener.id;

  // After a restart, a holder is about to hand its slab back.
  const Lease* lease = FindGranted(opener.name);
  if (lease != nullptr && !lease->has_slab && !opener.Objection(*lease))
    open.timeout = std::max(open.timeout, context_.lease_ttl);
  std::optional<Failure> refusal = context_.tenants.Refusal(opener.name.tenant, Tenants::kWaiter);
  if (open.timeout <= Duration::zero()) {
    refusal =
        Failure(Code::kNotFound, Explain(opener), ".").WithAdvice("Pass timeout= to wait for it.");
  }
  if (refusal) {
    RefuseOpen(opener, *refusal);
  } else {
    waiters_.Add({opener.id, opener.holder, opener.name, context_.now + open.timeout});
    sessions_.AddRequest(opener.holder, opener.id);
    openers_.emplace(std::tuple(opener.name.pool, opener.name.text, opener.id), opener);
  }
  return opener.id;
}

void NameTable::Withdraw(LeaseId id, const Failure& why) {
  StopOpening(id);
  context_.effects.emplace_back(Refusal{id, why});
}

void NameTable::WakeOpeners(const Name& name) {
  for (const Opener& opener : Openers(name)) {
    if (TryOpen(opener)) StopOpening(opener.id);
  }
}

std::vector<Holder> NameTable::ReadersOf(const Lease& request) const {
  std::vector<Holder> readers;
  if (!request.linked() && !request.draft()) return readers;
  for (const Opener& opener : Openers(request.full_name())) {
    const bool would_see =
        opener.name.space == request.space &&
        std::ranges::count(context_.policy.OwnersSeenBy(opener.name.tenant), request.tenant) > 0;
    if (request.draft() ? would_see : Find(opener.name) == &request)
      readers.push_back(opener.holder);
  }
  return readers;
}

std::string NameTable::Explain(const Opener& opener) const {
  const Name& name = opener.name;
  const Lease* lease = FindGranted(name);
  if (lease == nullptr) {
    return Cat("tenant ", Printable(name.tenant), " has published nothing of that name",
               name.space.empty() ? "" : " in namespace " + Quoted(name.space));
  }
  if (auto objection = opener.Objection(*lease)) return *std::move(objection);
  if (lease->published())
    return "the daemon has restarted, and no holder has reconnected and handed its slab back yet";
  return Cat("its writer (pid ", lease->holder->pid, ") has not published it");
}

// Answers the request, unless it has to wait.
bool NameTable::TryOpen(const Opener& opener) {
  // A job that is still running on a GPU may need a name on the host in order to finish.
  const auto holds = [&](const Pool& pool) {
    return sessions_.holders().ProcessHolds(opener.holder, pool.id());
  };
  if (const auto shut =
          context_.Shut(opener.name.pool, std::ranges::any_of(context_.pools, holds))) {
    RefuseOpen(opener, *shut);
    return true;
  }
  Lease* lease = FindGranted(opener.name);
  if (lease == nullptr) return false;
  if (const char* mismatch = Mismatch(lease->kind, opener.mode)) {
    RefuseOpen(opener, Failure(Code::kFailedPrecondition, mismatch));
    return true;
  }
  if (!lease->published() || !lease->has_slab || opener.Objection(*lease)) return false;
  if (const auto refusal = context_.tenants.Refusal(opener.name.tenant, Tenants::kOpened)) {
    RefuseOpen(opener, *refusal);
    return true;
  }
  const auto hold = std::ranges::find(lease->holds, opener.holder.session, &Hold::session);
  if (hold != lease->holds.end() && hold->count >= kMaxOpens) {
    RefuseOpen(opener, Failure(Code::kOutOfMemory, "a session may have one buffer open at most ",
                               kMaxOpens, " times.")
                           .WithAdvice("Release some."));
    return true;
  }
  lease->tainted |= lease->tenant != opener.name.tenant;  // A mapping cannot be taken back.
  sessions_.AddHold(*lease, opener.holder.session);
  if (opener.keeps_mapping) context_.PoolOf(*lease).NoteWriter(*lease, opener.holder);
  context_.effects.emplace_back(Opened{opener.id, *lease});
  sessions_.UpdateState(*lease, Cause::kResumed);
  return true;
}

void NameTable::RefuseOpen(const Opener& opener, const Failure& why) {
  context_.effects.emplace_back(
      Refusal{opener.id, why.Within("cannot open ", Quoted(opener.name.text), " on ",
                                    context_.pool(opener.name.pool).spec().name, ": ")});
}

std::vector<NameTable::Opener> NameTable::Openers(const Name& name) const {
  std::vector<Opener> found;
  for (auto it = openers_.lower_bound({name.pool, name.text, {}}); it != openers_.end(); ++it) {
    if (it->second.name.pool != name.pool || it->second.name.text != name.text) break;
    found.push_back(it->second);
  }
  return found;
}

void NameTable::StopOpening(LeaseId id) {
  const Waiter& waiter = waiters_.all().at(id);
  openers_.erase({waiter.name.pool, waiter.name.text, id});
  sessions_.RemoveRequest(waiter.holder, id);
  waiters_.Remove(id);
}

}  // namespace commpool::daemon
