// Lets the ranks of a group go on together or fail together.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "client/src/base/hash.h"
#include "client/src/collective/exchange.h"
#include "common/bytes.h"

namespace commpool::client {

// What a rank is doing. The numbers cross between ranks, so they never change.
enum class Operation : std::uint32_t {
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
  kAdmit = 11,
  kSuspend = 12,
  kResume = 13,
  kClaim = 14,
  kTakeTurn = 15,
  kReleaseTurn = 16,
};

// What must be equal on every rank.
struct Proposal {
  Operation operation = Operation::kOpen;
  Bytes size = 0;
  std::uint64_t sequence = 0;  // Buffers acquired so far in this step.
  std::uint64_t layout = 0;    // A hash of whatever else must match.
};

// NCCL checks little of this and has no timeouts: ranks that differ would hang in a registration,
// or read each other's windows at the wrong offset. Not thread-safe.
class Agreement {
 public:
  // `exchange` may be empty for a rank that never meets the others. Unless `binding`, the ranks
  // meet in Open() and the two Gathers only, and everything else is decided by each alone.
  Agreement(std::string group, int rank, int size, Exchange exchange, bool binding, Seconds limit);
  // For a rank that is alone.
  Agreement() : Agreement({}, 0, 1, nullptr, false, {}) {}

  // The first exchange. `settings` must be equal on all ranks. Returns the id that rank 0 drew.
  std::uint64_t Open(std::uint64_t settings, std::uint64_t daemon_id,
                     const std::function<void()>& work);
  // The first exchange over another transport, which replaces the old one. Returns whether any rank
  // had lost another on the old one.
  bool Reopen(Exchange exchange, std::uint64_t daemon_id);

  // Runs `work`, then meets the other ranks. Returns on all of them, or throws on all that came:
  // kTimeout for a missing rank, kRankMismatch for an odd proposal, or the code of the failed work.
  void RunCollective(const Proposal& proposal, const std::function<void()>& work = {});

  // The same. Returns whether `work` returned true on any rank.
  bool Any(const Proposal& proposal, const std::function<bool()>& work);

  // As RunCollective(), but binding or not, and `work` may take `wait` on top of the usual limit.
  void Gather(const Proposal& proposal, const std::function<void()>& work, Seconds wait = {});
  // The same. Returns the ranks on which `work` returned true.
  std::vector<int> GatherFlags(const Proposal& proposal, const std::function<bool()>& work);

  bool binding() const { return binding_; }
  // Whether there are other ranks, and a way to them.
  bool connected() const { return exchange_ && size_ > 1; }
  // The id of each rank's daemon. Without a connection, only that of this one.
  const std::vector<std::uint64_t>& daemons() const { return daemons_; }
  std::uint64_t own_daemon() const { return daemons_[connected() ? rank_ : 0]; }
  int local_ranks() const { return local_ranks_; }
  // Whether the latest exchange lacked a rank. NCCL must not be called then: it would wait for it.
  bool rank_lost() const { return rank_lost_; }
  std::uint64_t exchanges() const { return exchanges_; }
  // Equal on ranks that have just met, and different for each meeting of each group.
  std::uint64_t ticket() const { return Hash().Add(id_).Add(round_).value(); }

 private:
  struct Vote;

  std::vector<Vote> Greet(std::uint64_t note, std::uint64_t daemon_id,
                          const std::function<void()>& work);
  std::vector<Vote> Meet(Vote& mine, bool exchange, const std::function<void()>& work,
                         Seconds wait = {});
  void CheckAllCame(const Vote& mine, const std::vector<std::uint8_t>& came) const;
  void CheckAllAlike(const std::vector<Vote>& votes) const;

  const std::string group_;
  const int rank_;
  const int size_;
  Exchange exchange_;
  const bool binding_;
  const Seconds limit_;
  std::uint64_t id_ = 0;
  std::uint64_t settings_ = 0;
  std::vector<std::uint64_t> daemons_ = {0};
  int local_ranks_ = 1;
  std::uint64_t round_ = 0;                  // On this transport.
  std::atomic<std::uint64_t> exchanges_{0};  // The group's stats read it during a meeting.
  bool rank_lost_ = false;
};

}  // namespace commpool::client
