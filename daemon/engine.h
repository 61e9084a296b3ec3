// Joins the ledger to the world: gives it the time, and carries out its effects.
#pragma once

#include <functional>
#include <unordered_map>
#include <utility>
#include <variant>

#include "daemon/event_loop.h"
#include "daemon/ledger/awake_clock.h"
#include "daemon/ledger/ledger.h"
#include "daemon/slabs/device.h"
#include "daemon/slabs/slab_store.h"

namespace commpool::daemon {

// Both servers are translations onto this. Use it only on the loop. Its callbacks may read the
// ledger, but must not change it.
class Engine {
 public:
  // The lease that was granted, or why none was. Valid during the callback.
  using Answer = std::variant<const Lease*, const Failure*>;
  using OnAnswer = std::function<void(Answer)>;
  using OnEvent = std::function<void(const Event&)>;

  // `devices` are those of `options.pools`, in the same order.
  Engine(EventLoop& loop, const LedgerOptions& options, Devices devices);

  const Ledger& ledger() const { return ledger_; }
  const Device& device(PoolId pool) const { return *devices_.at(Number(pool)); }
  SlabStore& slabs() { return slabs_; }

  // Brings the ledger up to the present.
  void Advance();

  // Calls `change(ledger)` at the present time, and carries out the effects. Throws what it throws.
  template <typename Change>
  void Apply(Change&& change) {
    Advance();
    std::forward<Change>(change)(ledger_);
    CarryOutEffects();
  }

  // Either throws, or calls `on_answer` exactly once: at once or later.
  template <typename LeaseRequest>
  void Request(LeaseRequest request, OnAnswer on_answer) {
    Apply([&](Ledger& ledger) {
      const LeaseId id = ledger.Request(std::move(request));
      unanswered_.emplace(id, std::move(on_answer));
    });
  }

  // Sets who hears of every change of a lease's state. May be null.
  void SetListener(OnEvent listener) { listener_ = std::move(listener); }

 private:
  void CarryOutEffects();
  void CarryOut(const CreateSlab& create);
  void CarryOut(const FreeSlab& free);
  void CarryOut(const Event& event);
  void CarryOut(const Refusal& refusal);

  Ledger ledger_;
  AwakeClock clock_;
  Devices devices_;
  SlabStore slabs_;
  std::unordered_map<LeaseId, OnAnswer> unanswered_;
  OnEvent listener_;
  Ticker ticker_;
};

}  // namespace commpool::daemon
