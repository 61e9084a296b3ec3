#include "daemon/engine/engine.h"

#include <algorithm>

#include "daemon/base/log.h"
#include "daemon/base/process_info.h"
#include "daemon/engine/log_events.h"

namespace commpool::daemon {
namespace {

constexpr std::chrono::milliseconds kLongestTick(50);

// How often an idle daemon looks at the clock, and so how late it may act on a deadline.
Duration TickFor(Duration lease_ttl) { return std::min<Duration>(kLongestTick, lease_ttl / 20); }

// A gap of more ticks than this is a stall. It takes at most a fifth of a TTL from any holder.
constexpr int kTicksInLongestStep = 4;

// Explaining a wait looks at every holder, and no trainer is answered meanwhile.
constexpr int kMostExplainedInTick = 32;

WallTime WallNow() { return std::chrono::system_clock::now(); }

}  // namespace

Engine::Engine(EventLoop& loop, const LedgerOptions& options, Devices devices,
               const std::filesystem::path& record, FdStore fd_store)
    : loop_(loop),
      ledger_(options),
      clock_(std::chrono::steady_clock::now(), {}),
      devices_(std::move(devices)),
      slabs_(loop),
      record_(record),
      fd_store_(std::move(fd_store)) {
  counters_.pools.resize(devices_.size());
  Restore();
  StartTicking(options.lease_ttl);
}

void Engine::Restore() {
  Accounts accounts = record_.TakeAccounts();
  // The driver may only be late. Nothing promises that a second cuInit in one process would work,
  // so it is for a new daemon to try, with the record as it is.
  const auto is_gpu = [](const auto& device) { return device->info().is_gpu; };
  const auto on_gpu = [](const auto& entry) { return entry.second.pool.starts_with("GPU-"); };
  if (std::ranges::none_of(devices_, is_gpu) && std::ranges::any_of(accounts.leases, on_gpu)) {
    throw Failure(Code::kUnavailable, "there is no usable GPU, but ", record_.path(),
                  " has leases on one.")
        .WithAdvice(
            "Start again once the driver works. If the GPUs are gone for good, remove that file.");
  }
  std::map<LeaseId, Fd> passed = fd_store_.TakePassed();
  for (auto& [id, saved] : accounts.leases) {
    const SlabId slab{Number(id)};
    if (!saved.lease.is_room()) slabs_.Expect(slab, saved.inode);
    const auto fd = passed.find(id);
    if (fd == passed.end() || !saved.lease.named()) continue;
    try {
      const Device& from = device(ledger_.FindPool(saved.pool));
      slabs_.Adopt(slab, from.Recognize(std::move(fd->second), saved.lease.size, saved.inode));
      saved.lease.has_slab = true;
    } catch (const Failure& failure) {
      Log(Level::kWarning, "systemd's fd of lease ", Number(id),
          " cannot be used: ", failure.what());
    }
  }
  for (const LeaseId id : ledger_.Restore(accounts)) {
    Log(Level::kWarning, "lease ", Number(id), " on ", accounts.leases.at(id).pool,
        " is no longer counted: its pool is gone, or its entry in the record is damaged");
    slabs_.Free(SlabId{Number(id)}, nullptr);
  }
  for (const auto& [id, fd] : passed) {
    const auto lease = ledger_.leases().find(id);
    if (lease == ledger_.leases().end() || !lease->second.held_by_ttl()) fd_store_.Drop(id);
  }
  for (const auto& [id, lease] : ledger_.leases()) history_.NoteLease(lease, lease.size, WallNow());
  CarryOutEffects();
  if (unrecorded_) throw Failure(*unrecorded_);
}

void Engine::StartTicking(Duration lease_ttl) {
  ticker_ = std::make_unique<Ticker>(loop_, TickFor(lease_ttl), [this] {
    cards_.Poll();
    Advance();
    ExplainWaits();
    slabs_.Relieve();
    if (unrecorded_) unrecorded_ = record_.Update({}, ledger_, slabs_);
  });
  clock_.SetLongestStep(kTicksInLongestStep * TickFor(lease_ttl));
}

void Engine::NoteSwitch(SessionId session, const RegionUse& region) {
  const RegionUse::Switch& last = *region.last_switch;
  Counters::Switches& switches = last.resumed ? counters_.resumes : counters_.suspends;
  switches.waits.Add(last.wait);
  switches.copies.Add(last.copy);
  switches.copied += last.copied;
  LogSwitch(region, ledger_.sessions().at(session).process, device(region.pool).info().name);
  history_.NoteSwitch(SubjectOf(session, region.pool, region.label.job, region.label.name), last,
                      region.size, WallNow());
}

void Engine::NoteDeath(SessionId session) {
  for (const auto& [id, lease] : ledger_.sessions().at(session).leases) {
    // The job of what it has only opened is the writer's.
    const bool own = lease->holder && lease->holder->session == session;
    history_.NoteDeath(SubjectOf(session, lease->pool, own ? lease->group.job : "", ""),
                       lease->size, WallNow());
  }
}

Subject Engine::SubjectOf(SessionId session, PoolId pool, std::string job, std::string name) const {
  const Process& process = ledger_.sessions().at(session).process;
  return {pool, process.pid, process.tenant, std::move(job), std::move(name)};
}

Engine::Asker Engine::AskerOf(const SessionRequest& request) const {
  const std::string& name = request.name.empty() ? request.group.name : request.name;
  return {.who = SubjectOf(request.session, request.pool, request.group.job, name),
          .size = std::max(request.size, request.for_slab),
          .session = request.session};
}

Engine::Asker Engine::AskerOf(const ResizeRequest& request) const {
  const Lease& claim = ledger_.FindHeld(request.session, request.lease);
  return {.who = SubjectOf(request.session, claim.pool, claim.group.job, claim.group.name),
          .size = request.size - std::min(request.size, claim.size),
          .session = request.session};
}

Engine::Asker Engine::AskerOf(const OpenRequest& request) const {
  return {.who = SubjectOf(request.session, request.pool, "", request.name),
          .opens = true,
          .session = request.session};
}

Engine::Asker Engine::AskerOf(const OperatorRequest& request) {
  return {.who = {.pool = request.pool, .tenant = request.tenant, .name = request.name},
          .size = request.size};
}

// A wait enters the history at its first tick, so the many that end at once cost nothing. A rank
// whose group is still gathering does not yet know what it will wait for.
void Engine::ExplainWaits() {
  int left = kMostExplainedInTick;
  for (auto id = unexplained_.begin(); id != unexplained_.end() && left > 0;) {
    const auto waiter = ledger_.waiters().find(*id);
    if (waiter != ledger_.waiters().end()) {
      if (ledger_.IsGathering(*id)) {
        ++id;
        continue;
      }
      Asker& asker = unanswered_.at(*id);
      asker.wait =
          history_.BeginWait(asker.who, asker.size, StartOf(asker),
                             ledger_.ObstacleOf(waiter->second), ledger_.Explain(waiter->second));
      --left;
    }
    id = unexplained_.erase(id);
  }
}

WallTime Engine::StartOf(const Asker& asker) const {
  return WallNow() - (ledger_.now() - asker.waiting_since.value_or(ledger_.now()));
}

void Engine::RewriteRecord() {
  record_.Reopen();
  unrecorded_ = record_.Update({}, ledger_, slabs_);
}

void Engine::Configure(const LedgerOptions& options) {
  StartTicking(options.lease_ttl);
  Apply([&](Ledger& ledger) { ledger.Configure(options); });
}

void Engine::Advance() {
  ledger_.SetUptime(Uptime());
  ledger_.Advance(clock_.Read(std::chrono::steady_clock::now()));
  CarryOutEffects();
}

void Engine::ReadCards() {
  for (const Pool& pool : ledger_.pools()) cards_.Read(pool.id());
  Advance();
}

void Engine::CarryOutEffects() {
  for (Effects effects; !(effects = ledger_.TakeEffects()).empty();) {
    unrecorded_ = record_.Update(effects, ledger_, slabs_);
    for (const Effect& effect : effects) {
      std::visit([this](const auto& what) { CarryOut(what); }, effect);
    }
  }
  for (const auto& [whom, bytes] : Asks(ledger_.asks())) {
    const auto lender = lenders_.extract(whom.first);
    if (const std::shared_ptr<Task> asked = lender ? lender.mapped().lock() : nullptr) (*asked)();
  }
}

void Engine::WhenAsked(SessionId session, const std::shared_ptr<Task>& asked) {
  std::erase_if(lenders_, [](const auto& entry) { return entry.second.expired(); });
  lenders_[session] = asked;
  CarryOutEffects();
}

void Engine::CarryOut(const CreateSlab& create) {
  const auto done = [this, create](const std::optional<Failure>& failure) {
    Apply([&](Ledger& ledger) {
      if (failure) {
        Log(Level::kWarning, "cannot create a slab of ", FormatBytes(create.size), " on ",
            device(create.pool).info().name, ": ", failure->what());
        ledger.SlabFailed(create.pool, create.slab, *failure);
      } else {
        ledger.SlabCreated(create.pool, create.slab);
      }
    });
  };
  slabs_.Create(create.slab, device(create.pool), create.size, done);
}

void Engine::CarryOut(const FreeSlab& free) {
  slabs_.Free(free.slab, [this, free] {
    Apply([&](Ledger& ledger) { ledger.SlabFreed(free.pool, free.slab); });
  });
}

void Engine::CarryOut(const Event& event) {
  KeepFds(event.lease);
  const bool ended = event.lease.state == LeaseState::kReleased;
  history_.NoteLease(event.lease, ended ? 0 : event.lease.size, WallNow());
  if (event.cause == Cause::kGranted) Grant(event.lease.id, event.lease);
  ++counters_.pools.at(Number(event.lease.pool)).events.at(IndexOf(event.cause));
  LogEvent(event, device(event.lease.pool).info().name);
  if (listener_) listener_(event);
}

void Engine::CarryOut(const LeaseChanged& changed_lease) {
  const auto lease = ledger_.leases().find(changed_lease.lease);
  if (lease != ledger_.leases().end()) KeepFds(lease->second);
}

void Engine::CarryOut(const Opened& opened) { Grant(opened.request, opened.lease); }

// Even if it is not recorded: the holder tells a new daemon each claim's size.
void Engine::CarryOut(const Done& done) {
  Reply(unanswered_.extract(done.request).mapped(), static_cast<const Lease*>(nullptr));
}

void Engine::CarryOut(const Refusal& refusal) {
  Reply(unanswered_.extract(refusal.lease).mapped(), &refusal.why);
}

// A hold that the next daemon would not know of is taken back.
void Engine::Grant(LeaseId request, const Lease& lease) {
  const Asker asker = std::move(unanswered_.extract(request).mapped());
  if (!unrecorded_) {
    if (!asker.opens) ++counters_.pools.at(Number(asker.who.pool)).grants.at(IndexOf(lease.kind));
    return Reply(asker, &lease);
  }
  Reply(asker, &*unrecorded_);
  if (!ledger_.leases().contains(lease.id)) return;
  if (asker.session) {
    const SlabReturn slab{lease.id};
    ledger_.Release(*asker.session, {&slab, 1});
  } else {
    ledger_.Revoke(lease.id);
  }
}

void Engine::Reply(const Asker& asker, Answer answer) {
  const auto* failure = std::get_if<const Failure*>(&answer);
  if (failure != nullptr) NoteRefusal(asker, **failure);
  if (asker.waiting_since) {
    Counters::Waits& waits = asker.opens ? counters_.for_name : counters_.for_room;
    (failure != nullptr ? waits.refused : waits.granted).Add(ledger_.now() - *asker.waiting_since);
  }
  std::optional<History::Id> wait = asker.wait;
  // One that no tick has explained has waited for its peers, or for less than a tick.
  if (!wait && asker.waiting_since &&
      (failure != nullptr || ledger_.now() - *asker.waiting_since > kLongestTick)) {
    wait = history_.BeginWait(asker.who, asker.size, StartOf(asker), Obstacle::kPeers, "");
  }
  if (wait) {
    LogEntryOf(history_.EndWait(*wait, failure != nullptr ? *failure : nullptr, WallNow()),
               device(asker.who.pool).info().name);
  }
  asker.on_answer(answer);
}

void Engine::NoteRefusal(const Asker& asker, const Failure& why) {
  ++counters_.pools.at(Number(asker.who.pool)).refusals.at(IndexOf(why.code()));
  if (asker.waiting_since) return;  // Its wait says how it ended.
  if (const HistoryEntry* entry = history_.NoteRefusal(asker.who, asker.size, why, WallNow())) {
    LogEntryOf(*entry, device(asker.who.pool).info().name);
  }
}

// Keeps the fds that a lease needs only while it is published, and lets go of them after.
void Engine::KeepFds(const Lease& lease) {
  if (!lease.named()) return;
  if (!lease.published()) slabs_.CloseDoor(lease.slab);
  if (lease.held_by_ttl() && lease.has_slab) {
    fd_store_.Keep(lease.id, slabs_.Find(lease.slab));
  } else {
    fd_store_.Drop(lease.id);
  }
}

}  // namespace commpool::daemon
