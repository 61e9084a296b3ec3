// A ledger with a clock and a slab store that move only when a test says so.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "daemon/ledger/ledger.h"
#include "tests/daemon/ledger/ledger_invariants.h"

namespace commpool::daemon {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

inline constexpr Bytes kMiB = 1 << 20;
inline constexpr Bytes kChunk = 2 * kMiB;
inline constexpr Duration kLong = std::chrono::hours(1);
inline constexpr PoolId kHost{0};
inline constexpr PoolId kGpu0{1};
inline constexpr PoolId kGpu1{2};

// Three pools of 80 MiB.
inline LedgerOptions TestOptions(Duration warm_for = 30s) {
  return {.pools = {{"host", 80 * kMiB, 4096},
                    {"GPU-0", 80 * kMiB, 2 * kMiB, /*is_gpu=*/true},
                    {"GPU-1", 80 * kMiB, 2 * kMiB, /*is_gpu=*/true}},
          .lease_ttl = 10s,
          .warm_for = warm_for};
}

// The code of the Failure that `call` throws, if it does.
template <typename Call>
std::optional<Code> CodeOf(Call call) {
  try {
    call();
    return std::nullopt;
  } catch (const Failure& failure) {
    return failure.code();
  }
}

class LedgerTest : public ::testing::Test {
 protected:
  explicit LedgerTest(Duration warm_for = 30s) : ledger_(TestOptions(warm_for)) {}

  void TearDown() override { CheckInvariants(ledger_); }

  static SessionRequest Want(SessionId session, Bytes mebibytes, PoolId pool = kHost) {
    return {session, pool, mebibytes * kMiB, {.id = 1, .name = "dp", .size = 1}};
  }

  // Asks, and lets all the work that follows end.
  template <typename Request>
  LeaseId Ask(Request request) {
    const LeaseId id = ledger_.Request(std::move(request));
    FinishWork();
    return id;
  }

  LeaseId Take(SessionId session, Bytes mebibytes, PoolId pool = kHost) {
    const LeaseId id = Ask(Want(session, mebibytes, pool));
    EXPECT_EQ(State(id), LeaseState::kActive) << Message(id);
    return id;
  }

  LeaseId Wait(SessionId session, Bytes mebibytes, Duration timeout = 5s) {
    SessionRequest request = Want(session, mebibytes);
    request.timeout = timeout;
    return Ask(request);
  }

  LeaseId Claim(SessionId session, Bytes mebibytes, Duration timeout = {}, PoolId pool = kHost) {
    return Ask(SessionRequest{.session = session,
                              .pool = pool,
                              .size = mebibytes * kMiB,
                              .timeout = timeout,
                              .kind = Kind::kClaim});
  }

  // Grows a region's claim to `size` out of a promise, or makes the claim if there is none yet.
  void DrawOn(LeaseId promise, SessionId session, PoolId gpu, std::optional<LeaseId>& region,
              Bytes size, GroupLabel label = {}) {
    if (region) {
      Ask(ResizeRequest{session, *region, size, false, kLong, promise});
      return;
    }
    region = Ask(SessionRequest{.session = session,
                                .pool = gpu,
                                .size = size,
                                .group = std::move(label),
                                .timeout = kLong,
                                .kind = Kind::kRegion,
                                .claim = promise});
  }

  // A named lease with a TTL of 20 s.
  LeaseId Create(SessionId session, const std::string& name, Kind kind = Kind::kBuffer,
                 Bytes mebibytes = 1) {
    return Ask(SessionRequest{.session = session,
                              .pool = kHost,
                              .size = mebibytes * kMiB,
                              .timeout = 5s,
                              .kind = kind,
                              .name = name,
                              .ttl = 20s});
  }

  LeaseId Publish(SessionId session, const std::string& name, Kind kind = Kind::kBuffer) {
    const LeaseId id = Create(session, name, kind);
    ledger_.Publish(session, id, /*writable=*/false);
    Collect();
    return id;
  }

  // Returns the request's id.
  LeaseId Open(SessionId session, const std::string& name, Duration timeout = {},
               OpenMode mode = OpenMode::kRead) {
    return Ask(OpenRequest{session, kHost, name, mode, timeout});
  }

  // The lease that the request has opened, if any.
  std::optional<LeaseId> OpenedBy(LeaseId request) {
    Collect();
    return opened_.contains(request) ? std::optional(opened_.at(request)) : std::nullopt;
  }

  bool Waits(LeaseId request) const { return ledger_.waiters().contains(request); }

  void Give(SessionId session, LeaseId id, bool unclean = false) {
    ledger_.Release(session, std::vector<SlabReturn>{{id, unclean}});
    Collect();
  }

  void Kill(SessionId session) {
    ledger_.CloseSession(session, Cause::kHolderDied);
    Collect();
  }

  void Pass(Duration duration) {
    ledger_.Advance(now_ += duration);
    Collect();
  }

  void Collect() {
    for (const Effect& effect : ledger_.TakeEffects()) {
      if (const auto* create = std::get_if<CreateSlab>(&effect)) creates_.push_back(*create);
      if (const auto* free = std::get_if<FreeSlab>(&effect)) frees_.push_back(*free);
      if (const auto* event = std::get_if<Event>(&effect)) events_.push_back(*event);
      if (const auto* open = std::get_if<Opened>(&effect)) opened_[open->request] = open->lease.id;
      if (const auto* done = std::get_if<Done>(&effect)) done_.insert(done->request);
      if (const auto* no = std::get_if<Refusal>(&effect)) refusals_.emplace(no->lease, no->why);
    }
  }

  // Ends the oldest creation, with `failure` if there is one.
  void FinishCreate(const std::optional<Failure>& failure = std::nullopt) {
    Collect();
    const CreateSlab create = creates_.at(0);
    creates_.pop_front();
    failure ? ledger_.SlabFailed(create.pool, create.slab, *failure)
            : ledger_.SlabCreated(create.pool, create.slab);
    Collect();
  }

  void FinishFree() {
    Collect();
    const FreeSlab free = frees_.at(0);
    frees_.pop_front();
    ledger_.SlabFreed(free.pool, free.slab);
    Collect();
  }

  void FinishWork() {
    for (Collect(); !creates_.empty() || !frees_.empty();) {
      creates_.empty() ? FinishFree() : FinishCreate();
    }
  }

  // Nullopt if the lease has not been granted, or has ended.
  std::optional<LeaseState> State(LeaseId id) const {
    return ledger_.leases().contains(id) ? std::optional(ledger_.FindLease(id).state)
                                         : std::nullopt;
  }

  std::optional<Code> Refused(LeaseId id) const {
    return refusals_.contains(id) ? std::optional(refusals_.at(id).code()) : std::nullopt;
  }
  std::string Message(LeaseId id) const { return Refused(id) ? refusals_.at(id).what() : ""; }

  SlabId SlabOf(LeaseId id) const { return ledger_.FindLease(id).slab; }
  Bytes LeasedMiB(PoolId pool = kHost) const { return ledger_.pool(pool).usage().leased / kMiB; }
  Bytes IdleMiB(PoolId pool = kHost) const { return ledger_.pool(pool).usage().idle / kMiB; }

  Ledger ledger_;
  const SessionId alice_ = ledger_.OpenSession({101, "uid:1", 0, 1});
  const SessionId also_alice_ = ledger_.OpenSession({102, "uid:1", 0, 2});
  const SessionId bob_ = ledger_.OpenSession({201, "uid:2", 0, 3});

  Time now_;
  std::deque<CreateSlab> creates_;  // In flight.
  std::deque<FreeSlab> frees_;      // In flight.
  std::vector<Event> events_;
  std::map<LeaseId, Failure> refusals_;
  std::map<LeaseId, LeaseId> opened_;  // By request.
  std::set<LeaseId> done_;
};

}  // namespace commpool::daemon
