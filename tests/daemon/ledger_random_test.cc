// Random clients, operators, deaths and slow or failing slab work, against the model.
#include <random>
#include <set>

#include "tests/daemon/ledger_fixture.h"
#include "tests/daemon/ledger_model.h"

namespace commpool::daemon {
namespace {

constexpr int kSteps = 10'000;

class RandomLedger : public testing::TestWithParam<int> {
 protected:
  using Entry = LedgerModel::Entry;
  using Stage = LedgerModel::Stage;
  using SlabStage = LedgerModel::Slab::Stage;

  void Step() {
    const std::uint64_t dice = Below(100);
    if (dice < 45) {
      ClientActs();
    } else if (dice < 82) {
      SlabWorkEnds(/*may_fail=*/true);
    } else if (dice < 90) {
      Pass(std::chrono::milliseconds(Below(2500)));
    } else if (dice < 96) {
      OperatorActs();
    } else {
      SessionComesOrGoes();
    }
    Check();
  }

  void Check() {
    const Effects effects = ledger_.TakeEffects();
    for (const Effect& effect : effects) {
      if (const auto* event = std::get_if<Event>(&effect)) causes_.insert(event->cause);
      if (const auto* refusal = std::get_if<Refusal>(&effect)) codes_.insert(refusal->why.code());
    }
    model_.Check(ledger_, effects);
  }

  void Pass(Duration duration) {
    ledger_.Advance(now_ += duration);
    model_.Advance(now_);
  }

  void ClientActs() {
    const auto session = Pick(model_.sessions(), [](const auto& s) { return s.connected; });
    if (!session) return;
    ledger_.Heard(*session);
    model_.Heard(*session);
    std::vector<SlabReturn> some;
    for (const auto& [id, entry] : model_.entries()) {
      if (entry.session == session && entry.stage == Stage::kHeld && Below(2) == 0) {
        some.push_back({id, Below(3) == 0});
      }
    }
    if (const std::uint64_t dice = Below(10); dice < 5) {
      SessionRequest request{*session, PoolId{Below(3)}, Size()};
      request.group = {.id = Below(2), .rank = static_cast<std::uint32_t>(Below(2))};
      if (request.pool != kHost && Below(4) == 0) request.origin = Origin::kClient;
      if (Below(2) == 0) request.timeout = std::chrono::milliseconds(Below(6000));
      if (Below(4) == 0) request.trade = some;
      model_.Request(ledger_.Request(request), request);
    } else if (dice < 8) {
      ledger_.Release(*session, some);
      model_.Release(some);
    } else {
      for (const SlabReturn& slab : some) {
        ledger_.Register(*session, slab.lease, Registration::kLocal, {});
        model_.Register(slab.lease);
      }
    }
  }

  // Returns false if there was none in flight.
  bool SlabWorkEnds(bool may_fail) {
    const auto id = Pick(model_.slabs(), [](const auto& slab) {
      return slab.stage == SlabStage::kCreating || slab.stage == SlabStage::kFreeing;
    });
    if (!id) return false;
    const LedgerModel::Slab slab = model_.slabs().at(*id);
    if (slab.stage == SlabStage::kFreeing) {
      ledger_.SlabFreed(slab.pool, *id);
      model_.Freed(*id);
    } else if (may_fail && Below(6) == 0) {
      const Code code = Below(4) == 0 ? Code::kInternal : Code::kOutOfMemory;
      ledger_.SlabFailed(slab.pool, *id, Failure(code, "the driver failed"));
      model_.Failed(*id);
    } else {
      ledger_.SlabCreated(slab.pool, *id);
      model_.Created(*id);
    }
    return true;
  }

  void OperatorActs() {
    const auto id = Pick(model_.entries(), [](const Entry& e) { return e.stage == Stage::kHeld; });
    const std::uint64_t dice = Below(4);
    if (!id || dice == 0) {
      const OperatorRequest request{PoolId{Below(3)}, Size(), Tenant(), "", 5s};
      model_.Request(ledger_.Request(request), request);
    } else if (dice == 1) {
      ledger_.Revoke(*id);
      model_.Revoke(*id);
    } else if (model_.entries().at(*id).session) {
      EXPECT_EQ(CodeOf([&] { ledger_.Release(*id); }), Code::kFailedPrecondition);
    } else if (dice == 2) {
      ledger_.Renew(*id, std::nullopt);
      model_.Renew(*id);
    } else {
      ledger_.Release(*id);
      model_.Release({{*id, /*unclean=*/true}});
    }
  }

  void SessionComesOrGoes() {
    if (model_.sessions().size() <= Below(10)) {
      const std::string tenant = Tenant();
      model_.Open(ledger_.OpenSession({static_cast<int>(Below(1000)), tenant}), tenant);
      return;
    }
    const SessionId id = *Pick(model_.sessions(), [](const auto&) { return true; });
    if (model_.sessions().at(id).connected && Below(2) == 0) {
      model_.Disconnect(id);
      EXPECT_EQ(ledger_.Disconnect(id), model_.sessions().contains(id));
    } else {
      Kill(id);
    }
  }

  void Kill(SessionId id) {
    ledger_.CloseSession(id, Cause::kHolderDied);
    model_.Close(id);
  }

  std::uint64_t Below(std::uint64_t bound) { return random_() % bound; }
  std::string Tenant() { return Cat("uid:", Below(2)); }

  // Mostly a few sizes, so that warm slabs match.
  Bytes Size() { return Below(8) == 0 ? 1 + Below(90 * kMiB) : (8 * kMiB) << Below(3); }

  template <typename Key, typename Value>
  std::optional<Key> Pick(const std::map<Key, Value>& from, const auto& matches) {
    std::vector<Key> keys;
    for (const auto& [key, value] : from) {
      if (matches(value)) keys.push_back(key);
    }
    return keys.empty() ? std::nullopt : std::optional(keys[Below(keys.size())]);
  }

  std::mt19937_64 random_{static_cast<std::uint64_t>(GetParam())};
  const LedgerOptions options_ = TestOptions(GetParam() % 4 == 0 ? 0s : 8s);
  Ledger ledger_{options_};
  LedgerModel model_{options_};
  Time now_;
  std::set<Cause> causes_;
  std::set<Code> codes_;
};

TEST_P(RandomLedger, KeepsThePromisesAfterEveryEventAndEndsEmpty) {
  for (int step = 0; step < kSteps; ++step) {
    Step();
    ASSERT_FALSE(HasFailure()) << "seed " << GetParam() << ", step " << step;
  }
  // A run that missed a kind of event would prove less than it seems to.
  EXPECT_EQ(causes_.size(), Number(Cause::kDrained));
  EXPECT_THAT(codes_, testing::IsSupersetOf({Code::kOutOfMemory, Code::kTimeout, Code::kInternal}));

  while (!model_.sessions().empty()) {
    Kill(model_.sessions().begin()->first);
    Check();
  }
  for (int round = 0; round < 2; ++round) {
    Pass(60s);
    do {
      Check();
    } while (SlabWorkEnds(/*may_fail=*/false));
  }
  EXPECT_TRUE(model_.slabs().empty());
  for (const Pool& pool : ledger_.pools()) EXPECT_EQ(pool.usage().leased + pool.usage().idle, 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomLedger, testing::Range(0, 12));

}  // namespace
}  // namespace commpool::daemon
