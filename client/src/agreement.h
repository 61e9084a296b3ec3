// Lets the ranks of a group go on together or fail together.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/src/exchange.h"
#include "common/bytes.h"

namespace commpool::client {

// What a rank is doing. The numbers cross between ranks, so they never change.
enum class Topic : std::uint32_t {
  kOpen = 1,
  kAcquire = 2,
  kReserve = 3,
  kStep = 4,
  kTrim = 5,
  kPlan = 6,
  kLease = 7,
  kRegister = 8,
  kQuiesce = 9,
  kDeregister = 10,
};

// What must be equal on every rank.
struct Claim {
  Topic topic = Topic::kOpen;
  Bytes size = 0;
  std::uint64_t sequence = 0;  // Buffers acquired so far in this step.
  std::uint64_t layout = 0;    // A hash of whatever else must match.
};

// NCCL checks little of this and has no timeouts: ranks that differ would hang in a registration,
// or read each other's windows at the wrong offset. Not thread-safe.
class Agreement {
 public:
  struct Opening {
    std::uint64_t group_id;
    int local_ranks;
  };

  // `exchange` may be empty for a rank that never meets the others. Unless `binding`, the ranks
  // meet in Open() only, and everything else is decided by each alone.
  Agreement(std::string group, int rank, int size, Exchange exchange, bool binding, Seconds limit);

  // The first exchange. `settings` must be equal on all ranks. Rank 0 draws the id.
  Opening Open(std::uint64_t settings, std::uint64_t daemon_id, const std::function<void()>& work);

  // Runs `work`, then meets the other ranks. Returns on all of them, or throws on all that came:
  // kTimeout for a missing rank, kRankMismatch for an odd claim, or the code of the failed work.
  void Together(const Claim& claim, const std::function<void()>& work = {});

  // The same with no work. Returns whether any rank raised `flag`.
  bool Any(const Claim& claim, bool flag);

  bool binding() const { return binding_; }
  // Whether the latest exchange lacked a rank. NCCL must not be called then: it would wait for it.
  bool rank_lost() const { return rank_lost_; }
  std::uint64_t exchanges() const { return round_; }

 private:
  struct Vote;

  std::vector<Vote> Meet(Vote mine, bool exchange, const std::function<void()>& work);
  void CheckAllCame(const Vote& mine, const std::vector<std::uint8_t>& came) const;
  void CheckAllAlike(const std::vector<Vote>& votes) const;

  const std::string group_;
  const int rank_;
  const int size_;
  const Exchange exchange_;
  const bool binding_;
  const Seconds limit_;
  std::uint64_t round_ = 0;
  bool rank_lost_ = false;
};

}  // namespace commpool::client
