#include "daemon/engine.h"

#include <algorithm>
#include <array>

#include "daemon/log.h"
#include "daemon/text.h"

namespace commpool::daemon {
namespace {

// How often an idle daemon looks at the clock, and so how late it may act on a deadline.
Duration TickFor(Duration lease_ttl) {
  return std::min<Duration>(std::chrono::milliseconds(50), lease_ttl / 20);
}

// A gap of more ticks than this is a stall. It takes at most a fifth of a TTL from any holder.
constexpr int kTicksInLongestStep = 4;

void LogEvent(const Event& event, const std::string& pool) {
  const Lease& lease = event.lease;
  const bool routine = (event.cause == Cause::kGranted || event.cause == Cause::kReleased) &&
                       lease.state != LeaseState::kDraining;
  const Level level = routine ? Level::kDebug : Level::kInfo;
  if (!LogEnabled(level)) return;

  constexpr std::array kStates = {"active", "expired", "revoked", "draining", "released"};
  constexpr std::array kCauses = {"it was granted",         "it was let go",
                                  "its TTL passed",         "its holder's socket closed",
                                  "its holder spoke again", "an operator revoked it",
                                  "its holder died",        "its group's other ranks are gone"};
  const std::string owner =
      lease.holder ? Cat("group ", Quoted(lease.group.name), ", pid ", lease.holder->pid)
                   : Cat("name ", Quoted(lease.name));
  Log(level, "lease ", Number(lease.id), " (", FormatBytes(lease.size), " on ", pool, ", ", owner,
      ") is ", kStates.at(Number(lease.state) - 1), ": ", kCauses.at(Number(event.cause) - 1));
}

}  // namespace

Engine::Engine(EventLoop& loop, const LedgerOptions& options, Devices devices)
    : ledger_(options),
      clock_(std::chrono::steady_clock::now(), kTicksInLongestStep * TickFor(options.lease_ttl)),
      devices_(std::move(devices)),
      slabs_(loop),
      ticker_(loop, TickFor(options.lease_ttl), [this] { Advance(); }) {}

void Engine::Advance() {
  ledger_.Advance(clock_.Read(std::chrono::steady_clock::now()));
  CarryOutEffects();
}

void Engine::CarryOutEffects() {
  for (const Effect& effect : ledger_.TakeEffects()) {
    std::visit([this](const auto& what) { CarryOut(what); }, effect);
  }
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
  if (event.cause == Cause::kGranted) unanswered_.extract(event.lease.id).mapped()(&event.lease);
  LogEvent(event, device(event.lease.pool).info().name);
  if (listener_) listener_(event);
}

void Engine::CarryOut(const Refusal& refusal) {
  unanswered_.extract(refusal.lease).mapped()(&refusal.why);
  Log(Level::kDebug, "refused a request: ", refusal.why.what());
}

}  // namespace commpool::daemon
