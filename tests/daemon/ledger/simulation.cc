#include "tests/daemon/ledger/simulation.h"

#include <array>
#include <memory>
#include <random>

#include "daemon/record/changes.h"
#include "daemon/record/record_format.h"
#include "tests/daemon/ledger/ledger_invariants.h"
#include "tests/daemon/ledger/ledger_model.h"

namespace commpool::daemon {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using Entry = LedgerModel::Entry;
using Stage = LedgerModel::Stage;
using SlabStage = LedgerModel::Slab::Stage;

constexpr Bytes kMiB = 1 << 20;

std::uint64_t NoInode(SlabId /*slab*/) { return 0; }

std::string Encoded(const Accounts& accounts, LeaseId id) {
  std::string bytes;
  if (accounts.leases.contains(id)) EncodeLease(accounts.leases.at(id), bytes);
  return bytes;
}

class Simulation {
 public:
  explicit Simulation(std::uint64_t seed) : random_(seed) { ledger_->TakeEffects(); }

  void Run(int events) {
    while (events_ < events) {
      if (OneIn(400)) {
        Restart();
      } else {
        Step();
      }
    }
    EndEverything();
  }

  int events() const { return events_; }
  std::string_view last_call() const { return last_call_; }

  void AddSeen(std::set<std::string>& seen) const {
    for (const std::string_view what : model_.seen()) seen.emplace(what);
    for (const auto& [what, number] : seen_) {
      seen.insert(number == 0 ? std::string(what) : Cat(what, " ", number));
    }
  }

 private:
  // The seed also picks what kind of node this is, so that some are crowded and some are calm.
  LedgerOptions FirstOptions() {
    LedgerOptions options{.pools = {{"host", 80 * kMiB, 4096},
                                    {"GPU-0", 80 * kMiB, 2 * kMiB, /*is_gpu=*/true},
                                    {"GPU-1", 80 * kMiB, 2 * kMiB, /*is_gpu=*/true}},
                          .lease_ttl = seconds(10),
                          .warm_for = seconds(OneIn(4) ? 0 : 8),
                          .limits = {.ttl = seconds(30)}};
    if (OneIn(2)) {
      options.limits = {.sessions = 3, .leases = 7, .waiters = 3, .fds = 14, .ttl = seconds(30)};
    }
    return options;
  }

  void Step() {
    const std::uint64_t dice = Below(100);
    if (dice < 54) {
      ClientActs();
    } else if (dice < 82) {
      SlabWorkEnds(/*may_fail=*/true);
    } else if (dice < 89) {
      Pass(milliseconds(OneIn(60) ? 50'000 : 250 * Below(8)));
    } else if (dice < 93) {
      OperatorActsOnALease();
    } else if (dice < 96) {
      OperatorChangesARule();
    } else {
      SessionComesOrGoes();
    }
  }

  // One event: makes the call, tells the model, and checks everything.
  void Do(std::string_view name, const auto& call, const auto& tell) {
    last_call_ = name;
    std::optional<Code> thrown;
    try {
      call();
    } catch (const Failure& failure) {
      thrown = failure.code();
    }
    LedgerModel::Verdict verdict;
    if constexpr (std::is_void_v<decltype(tell())>) {
      tell();
    } else {
      verdict = tell();
    }
    Require(thrown == verdict, "it threw code ", thrown ? Number(*thrown) : 0, ", not ",
            verdict ? Number(*verdict) : 0);
    seen_.emplace(name, thrown ? Number(*thrown) : 0);

    const Effects effects = ledger_->TakeEffects();
    Require(!thrown || effects.empty(), "it threw, and had effects");
    last_write_ = record_.size();
    record_ += EncodeChanges(effects, *ledger_, NoInode);
    for (const Effect& effect : effects) {
      if (const auto* event = std::get_if<Event>(&effect)) {
        seen_.emplace("cause", Number(event->cause));
        seen_.emplace("state", Number(event->lease.state));
      }
    }
    model_.Check(*ledger_, effects);
    if (++events_ % 64 != 0) return;
    CheckInvariants(*ledger_);
    for (const auto& [id, waiter] : ledger_->waiters()) {
      seen_.emplace("obstacle", Number(ledger_->ObstacleOf(waiter)));
    }
  }

  // For a call that the model takes in the same form.
  void Do(std::string_view name, const auto& call) {
    Do(name, [&] { call(*ledger_); }, [&] { return call(model_); });
  }

  void Ask(std::string_view name, const auto& request) {
    LeaseId id{};
    Do(name, [&] { id = ledger_->Request(request); }, [&] { return model_.Request(id, request); });
  }

  void Pass(Duration duration) {
    // As the library does within a heartbeat. A process that does not has tests of its own.
    while (const auto id = Pick(model_.slabs(), [](const auto& slab) {
             return slab.stage == SlabStage::kUnwanted;
           })) {
      Unmap(*model_.slabs().at(*id).mappers.begin(), *id);
    }
    now_ += duration;
    Do("advance", [&](auto& each) { each.Advance(now_); });
  }

  void Unmap(SessionId session, SlabId slab) {
    const std::vector<SlabId> slabs = {slab};
    Do("unmap", [&](auto& each) { each.Unmap(session, slabs); });
  }

  void ClientActs() {
    const auto found = Pick(model_.sessions(), [](const auto&) { return true; });
    if (!found) return SessionComesOrGoes();
    const SessionId session = *found;
    // Those that are not heard from for long are the stalled.
    if (OneIn(3)) return Do("heard", [&](auto& each) { each.Heartbeat(session); });
    if (OneIn(versions_odds_)) return UseVersions(session);
    if (OneIn(12)) return UseARegionsCalls(session);
    const std::uint64_t dice = Below(32);
    if (dice < 12) return AskForRoom(session);
    if (dice < 16) {
      const auto mode = OneIn(2) ? OpenMode::kRead : static_cast<OpenMode>(1 + Below(4));
      return Ask("open", OpenRequest{session, AnyPool(), Name(), mode, Timeout()});
    }
    if (dice < 22) {
      const std::vector<SlabReturn> slabs = Returns(session);
      return Do("release", [&](auto& each) { return each.Release(session, slabs); });
    }
    if (dice < 30) return UseALease(session, dice - 22);
    if (dice == 30) {
      const LeaseId id = AnyId([&](const Entry& e) { return !e.granted() && e.asker == session; });
      return Do("cancel", [&](auto& each) { each.Cancel(session, id); });
    }
    const PoolId pool = AnyPool();
    const std::string name = OneIn(5) ? "v" : Name();
    if (model_.Meanings(pool, model_.sessions().at(session).process.tenant, name).size() > 1)
      return;
    std::optional<LeaseId> only;
    if (OneIn(3)) only = AnyId([](const Entry& entry) { return entry.linked; });
    Do("unlink", [&](auto& each) { return each.Unlink(session, pool, name, only); });
  }

  void UseVersions(SessionId session) {
    const std::string name = OneIn(4) ? Name() : "v";
    const std::uint64_t dice = Below(10);
    if (dice < 3) {
      return Ask("draft", SessionRequest{.session = session,
                                         .pool = AnyPool(),
                                         .size = OneIn(2) ? unit_ : Size(),
                                         .timeout = Timeout(),
                                         .kind = Kind::kVersion,
                                         .name = name,
                                         .version = AnyVersion(),
                                         .ttl = seconds(1 + Below(32))});
    }
    if (dice < 5) {
      const auto newer_than = OneIn(2) ? std::optional(AnyVersion()) : std::nullopt;
      return Ask("fetch", OpenRequest{session, AnyPool(), name, OpenMode::kFetch, Timeout(), "",
                                      newer_than});
    }
    const LeaseId id = AnyId([](const Entry& entry) { return entry.draft && entry.granted(); });
    if (id == LeaseId{}) return;
    const Entry draft = model_.entries().at(id);
    if (dice < 7) {
      const std::string named = OneIn(8) ? name : draft.name;
      return Do("join", [&](auto& each) -> decltype(auto) {
        return each.Join(session, draft.pool, named, id);
      });
    }
    Publish(draft.asker && draft.holds.contains(*draft.asker) ? *draft.asker : session, id);
  }

  // But for promises and growth, which promises_test.cc drives.
  void UseARegionsCalls(SessionId session) {
    const std::uint64_t dice = Below(8);
    if (dice < 3) {
      return Ask("park", SessionRequest{.session = session,
                                        .pool = PoolId{0},
                                        .size = Size(),
                                        .timeout = Timeout(),
                                        .kind = Kind::kParked,
                                        .parked_from = PoolId{Below(3)},
                                        .only_idle = OneIn(3)});
    }
    if (dice == 3) return Do("keep nothing", [&](auto& each) { each.NoteKeepsNothing(session); });
    if (dice == 4) {
      const auto slab =
          Pick(model_.slabs(), [&](const auto& each) { return each.mappers.contains(session); });
      if (slab) Unmap(session, *slab);
      return;
    }
    const LeaseId id =
        AnyId([&](const Entry& e) { return e.kind == Kind::kClaim && e.holds.contains(session); });
    const Bytes has = id == LeaseId{} ? 0 : model_.entries().at(id).size;
    Ask("resize", OneIn(4) ? ResizeRequest{session, id, 200 * kMiB, OneIn(2)}
                           : ResizeRequest{session, id, Below(has + 1)});
  }

  void Publish(SessionId session, LeaseId id) {
    Do(
        "publish", [&] { ledger_->Publish(session, id, /*writable=*/false); },
        [&] { return model_.Publish(session, id); });
  }

  void AskForRoom(SessionId session) {
    SessionRequest request{.session = session, .pool = AnyPool(), .size = Size()};
    request.timeout = Timeout();
    const auto kept = Pick(model_.kept(), [&](const Entry& entry) {
      return entry.pid == model_.sessions().at(session).process.pid;
    });
    if (kept) {
      const Entry& before = model_.kept().at(*kept);
      request.pool = before.pool;
      request.size = before.size;
      request.group = {.id = before.group, .rank = before.rank, .size = 4};
      request.kind = before.kind;
      request.name = before.name;
      request.ttl = seconds(9);
      if (before.kind == Kind::kVersion) request.version = AnyVersion();
      if (before.kind == Kind::kParked) request.parked_from = PoolId{1};
      return Ask("ask again", request);
    }
    const GroupLabel group{
        .id = 1 + Below(2), .rank = static_cast<std::uint32_t>(Below(2)), .size = 4};
    const std::uint64_t dice = Below(12);
    if (dice < 5) {
      request.group = group;
      if (OneIn(5)) request.origin = Origin::kClient;
      if (OneIn(3)) request.trade = Returns(session);
      if (OneIn(4)) {
        request.claim = AnyId([&](const Entry& entry) {
          return entry.kind == Kind::kClaim && entry.holds.contains(session);
        });
      }
      return Ask("lease", request);
    }
    if (dice < 9) {
      request.kind = Kind::kClaim;
      if (dice > 5) request.group = group;
      if (dice == 6 && OneIn(2)) request.for_slab = 2 * request.size;
      if (dice > 6) request.gang = {static_cast<std::uint32_t>(1 + group.id), OneIn(8) ? 2U : 1U};
      return Ask("claim", request);
    }
    request.kind = dice == 9 ? Kind::kHandoff : Kind::kBuffer;
    request.name = Name();
    request.ttl = seconds(1 + Below(32));
    Ask("create", request);
  }

  void UseALease(SessionId session, std::uint64_t dice) {
    const auto own = [&](const auto& matches) {
      return AnyId([&](const Entry& e) { return e.holds.contains(session) && matches(e); });
    };
    if (dice < 4) {
      Publish(session, own([](const Entry& entry) { return entry.has_name(); }));
    } else if (dice < 7) {
      const LeaseId id = own([](const Entry& entry) { return !entry.has_name(); });
      Do(
          "register", [&] { ledger_->Register(session, id, Registration::kLocal, {"dp"}); },
          [&] { return model_.Register(session, id); });
    } else {
      const LeaseId id = own([](const Entry& entry) { return !entry.has_slab; });
      Do("deposit", [&](auto& each) { return each.Deposit(session, id); });
    }
  }

  // Returns false if there was none in flight.
  bool SlabWorkEnds(bool may_fail) {
    const auto id = Pick(model_.slabs(), [](const auto& slab) {
      return slab.stage == SlabStage::kCreating || slab.stage == SlabStage::kFreeing;
    });
    if (!id) return false;
    const PoolId pool = model_.slabs().at(*id).pool;
    if (model_.slabs().at(*id).stage == SlabStage::kFreeing) {
      Do("freed", [&] { ledger_->SlabFreed(pool, *id); }, [&] { model_.Freed(*id); });
    } else if (may_fail && OneIn(8)) {
      const Failure why(OneIn(4) ? Code::kInternal : Code::kOutOfMemory, "the driver failed");
      Do(
          "failed", [&] { ledger_->SlabFailed(pool, *id, why); },
          [&] { model_.Failed(*id, why.code()); });
    } else {
      Do("created", [&] { ledger_->SlabCreated(pool, *id); }, [&] { model_.Created(*id); });
    }
    return true;
  }

  void OperatorActsOnALease() {
    const std::uint64_t dice = Below(5);
    const LeaseId id = AnyId([&](const Entry& entry) { return dice == 2 || entry.timed(); });
    if (dice < 2) {
      Ask("acquire",
          OperatorRequest{AnyPool(), Size(), Tenant(), OneIn(3) ? "" : Name(), seconds(6)});
    } else if (dice == 2) {
      Do("revoke", [&](auto& each) { return each.Revoke(id); });
    } else if (dice == 3) {
      const auto ttl = OneIn(2) ? std::optional<Duration>(seconds(1 + Below(9))) : std::nullopt;
      Do("renew", [&](auto& each) { return each.Renew(id, ttl); });
    } else {
      Do("end", [&](auto& each) { return each.Release(id); });
    }
  }

  void OperatorChangesARule() {
    const PoolId pool = AnyPool();
    const std::string tenant = Tenant();
    const std::uint64_t dice = Below(12);
    if (dice < 4) {
      const std::string who = OneIn(4) ? "*" : tenant;
      const auto quota = OneIn(2) ? std::optional(8 * kMiB * Below(8)) : std::nullopt;
      Do("quota", [&](auto& each) { return each.SetQuota(pool, who, quota); });
    } else if (dice < 7) {
      const std::string other = Tenant();
      const bool shared = OneIn(2);
      Do("share", [&](auto& each) { return each.SetShare(tenant, other, shared); });
    } else if (dice < 11) {
      const auto state = OneIn(5) ? static_cast<PoolState>(2 + Below(2)) : PoolState::kOpen;
      Do("drain", [&](auto& each) { each.SetState(pool, state); });
    } else {
      options_.pools[Number(pool)].limit = (OneIn(2) ? 80 : 16 + 8 * Below(12)) * kMiB;
      options_.lease_ttl = seconds(4 + Below(8));
      options_.warm_for = seconds(OneIn(4) ? Below(3) : 5);
      options_.rules = {};
      if (OneIn(2)) options_.rules.quotas[{"host", OneIn(2) ? "*" : tenant}] = 40 * kMiB;
      if (OneIn(3)) options_.rules.shares.emplace("uid:0", "uid:1");
      Do("configure", [&](auto& each) { each.Configure(options_); });
    }
  }

  void SessionComesOrGoes() {
    if (model_.sessions().size() <= 2 + Below(7)) {
      const Process process{static_cast<int>(Below(12)), Tenant(), 1, ++last_token_};
      SessionId id{};
      return Do(
          "connect", [&] { id = ledger_->OpenSession(process); },
          [&] { return model_.Open(id, process); });
    }
    const SessionId id = Pick(model_.sessions(), [](const auto&) { return true; }).value();
    if (!OneIn(3)) return Close(id, OneIn(3) ? Cause::kReleased : Cause::kHolderDied);
    bool stays = false;
    Do("disconnect", [&] { stays = ledger_->Disconnect(id); }, [&] { model_.Disconnect(id); });
    Require(stays == model_.sessions().contains(id), "it gave the wrong answer");
  }

  void Close(SessionId id, Cause cause) {
    Do("close", [&] { ledger_->CloseSession(id, cause); }, [&] { model_.Close(id); });
  }

  // The daemon is killed while it records one more event.
  void TearRecord() {
    const LedgerModel before = model_;
    const int events = events_;
    Step();
    if (events_ == events || last_write_ == record_.size()) return;
    const Accounts whole = DecodeRecord(record_).accounts;
    record_.resize(last_write_ + Below(record_.size() - last_write_));
    const Accounts torn = DecodeRecord(record_).accounts;
    std::vector<LeaseId> unwritten;
    for (const Accounts* accounts : {&whole, &torn}) {
      for (const auto& [id, lease] : accounts->leases) {
        if (Encoded(whole, id) != Encoded(torn, id)) unwritten.push_back(id);
      }
    }
    model_.Rewind(before, unwritten, whole.rules != torn.rules);
    seen_.emplace("torn record", 0);
  }

  void Restart() {
    const bool torn = OneIn(2);
    if (torn) TearRecord();
    const bool fd_store = OneIn(2);
    Accounts accounts = DecodeRecord(record_).accounts;
    for (const auto& [id, entry] : model_.entries()) {
      if (!fd_store || !entry.timed() || !entry.has_slab || !accounts.leases.contains(id)) continue;
      accounts.leases.at(id).lease.has_slab = true;
    }
    for (const auto& [id, entry] : model_.entries()) {
      if (torn || entry.stage != Stage::kWaiting || entry.order == 0) continue;
      Require(accounts.line.contains(id) && Number(accounts.line.at(id).lease.place) == entry.order,
              "the record lacks the place of request ", Number(id));
    }
    for (const auto& [id, saved] : accounts.line) {
      Require(torn || model_.entries().contains(id) || model_.kept().contains(id),
              "the record keeps the place of request ", Number(id), ", which has gone");
    }
    ledger_ = std::make_unique<Ledger>(options_);
    now_ = {};
    Do(
        fd_store ? "restart with an fd store" : "restart without one",
        [&] { Require(ledger_->Restore(accounts).empty(), "a lease was left out"); },
        [&] { model_.Restart(*ledger_, accounts, fd_store); });
    record_ = EncodeLedger(1, "boot", *ledger_, NoInode);
  }

  void EndEverything() {
    while (!model_.sessions().empty()) Close(model_.sessions().begin()->first, Cause::kHolderDied);
    for (int round = 0; round < 3; ++round) {
      Pass(seconds(60));
      while (SlabWorkEnds(/*may_fail=*/false)) continue;
    }
    Require(model_.slabs().empty() && model_.entries().empty(), "a slab or a lease is left");
    CheckEmpty(*ledger_);
  }

  std::uint64_t Below(std::uint64_t bound) { return random_() % bound; }
  bool OneIn(std::uint64_t odds) { return Below(odds) == 0; }
  std::string Tenant() { return std::array{"uid:0", "uid:1", "uid:2", "uid:0"}[Below(4)]; }
  std::string Name() { return OneIn(3) ? "b" : "a"; }
  Version AnyVersion() { return {static_cast<std::int64_t>(Below(4))}; }
  PoolId AnyPool() { return PoolId{OneIn(2) ? busy_pool_ : Below(3)}; }
  Duration Timeout() { return milliseconds(OneIn(4) ? 0 : 250 * Below(40)); }

  // Mostly a few sizes, so that warm slabs match.
  Bytes Size() {
    if (OneIn(10)) return OneIn(4) ? 0 : 1 + Below(90 * kMiB);
    return unit_ << Below(3);
  }

  std::vector<SlabReturn> Returns(SessionId session) {
    std::vector<SlabReturn> some;
    for (const auto& [id, entry] : model_.entries()) {
      if (entry.holds.contains(session) && !OneIn(3)) some.push_back({id, OneIn(4)});
    }
    if (OneIn(12))
      some.push_back({AnyId([&](const Entry& e) { return e.holds.contains(session); })});
    return some;
  }

  // Usually one that matches, and sometimes anybody's, or nobody's.
  LeaseId AnyId(const auto& matches) {
    const bool any = OneIn(10);
    return Pick(model_.entries(), [&](const Entry& entry) { return any || matches(entry); })
        .value_or(LeaseId{});
  }

  template <typename Key, typename Value>
  std::optional<Key> Pick(const std::map<Key, Value>& from, const auto& matches) {
    std::vector<Key> keys;
    for (const auto& [key, value] : from) {
      if (matches(value)) keys.push_back(key);
    }
    return keys.empty() ? std::nullopt : std::optional(keys[Below(keys.size())]);
  }

  std::mt19937_64 random_;
  const std::uint64_t busy_pool_ = Below(2);
  const std::uint64_t versions_odds_ = OneIn(2) ? 3 : 20;
  const Bytes unit_ = (OneIn(2) ? 4 : 8) * kMiB;
  LedgerOptions options_ = FirstOptions();
  std::unique_ptr<Ledger> ledger_ = std::make_unique<Ledger>(options_);
  LedgerModel model_{options_};
  std::string record_ = EncodeLedger(1, "boot", *ledger_, NoInode);
  std::size_t last_write_ = 0;  // Where it began.
  Time now_;
  std::uint64_t last_token_ = 0;
  int events_ = 0;
  std::string_view last_call_;
  std::set<std::pair<std::string_view, std::uint64_t>> seen_;
};

}  // namespace

void Simulate(std::uint64_t seed, int events, std::set<std::string>& seen) {
  Simulation simulation(seed);
  try {
    simulation.Run(events);
  } catch (const std::exception& error) {
    throw std::logic_error(Cat("seed ", seed, ", event ", simulation.events(), " (",
                               simulation.last_call(), "): ", error.what()));
  }
  simulation.AddSeen(seen);
}

}  // namespace commpool::daemon
