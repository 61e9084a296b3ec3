// Keeps the ledger's view of each GPU as fresh as its decisions need.
#pragma once

#include <chrono>
#include <future>
#include <optional>
#include <vector>

#include "daemon/base/time_budget.h"
#include "daemon/ledger/ledger.h"
#include "daemon/slabs/device.h"

namespace commpool::daemon {

// The loop waits for each reading, so no lease changes meanwhile, and memory that is coming or
// going is never taken for unleased. The wait is bounded, and so is its share of the loop's time.
// An idle daemon reads nothing. Each call may add to the ledger's effects.
class CardReader {
 public:
  // Both must outlive it.
  CardReader(Ledger& ledger, const Devices& devices)
      : ledger_(ledger), devices_(devices), cards_(devices.size()) {}

  // Does nothing for the host, or if the last reading is younger than `max_age`.
  void Read(PoolId pool, Duration max_age = {});

  // Call one of these before each request.
  void Prepare(const SessionRequest& request);
  void Prepare(const ResizeRequest& request);
  void Prepare(const OperatorRequest& request) { Read(request.pool); }
  void Prepare(const OpenRequest& /*request*/) {}

  // Call it before and after each change. The room that it freed must not have been granted yet.
  void NoteChange();
  // Call it often.
  void Poll();

 private:
  using Clock = std::chrono::steady_clock;

  struct State {
    std::future<CardReading> late;  // A reading that the loop has stopped waiting for.
    Clock::time_point read_at;
    std::optional<Clock::time_point> silent_since;
    Bytes claimed = 0;
  };

  void PrepareToGrow(SessionId session, PoolId pool, Bytes more);
  std::optional<CardReading> Ask(PoolId pool);

  Ledger& ledger_;
  const Devices& devices_;
  std::vector<State> cards_;
  TimeBudget budget_;
};

}  // namespace commpool::daemon
