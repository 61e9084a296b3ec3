#include "client/src/collective/admission.h"

#include <algorithm>

namespace commpool::client {
namespace {

// The ranks have just met, but still reach their daemon one by one.
constexpr Seconds kLeastGangWait{0.5};

// Returns false if there is none now.
bool TryForRoom(const RoomCalls& calls) {
  try {
    calls.claim({}, {});
    return true;
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
    return false;
  }
}

}  // namespace

void AdmitTogether(Agreement& agreement, Operation operation, const RoomCalls& calls,
                   Seconds timeout) {
  const bool may_wait = timeout > Seconds::zero();
  const Proposal proposal{.operation = operation, .layout = may_wait ? 1U : 0U};
  if (!agreement.GatherFlags(proposal, calls.holds_memory).empty() || !may_wait) {
    agreement.GatherFlags(proposal, [&] {
      calls.claim({}, {});
      return false;
    });
    return;
  }

  const Deadline deadline(timeout);
  const std::vector<std::uint64_t>& daemons = agreement.daemons();
  const std::uint64_t mine = agreement.own_daemon();
  const auto [lowest, highest] = std::ranges::minmax(daemons);
  for (std::uint64_t turn = lowest;;) {
    const auto wait_if_my_turn = [&] {
      const Gang gang{agreement.local_ranks(), agreement.rounds()};
      const Seconds least = gang.size > 1 ? kLeastGangWait : Seconds::zero();
      if (mine == turn) calls.claim(gang, std::max(deadline.left(), least));
      return false;
    };
    agreement.GatherFlags(proposal, wait_if_my_turn, timeout);
    if (turn == highest) return;

    const std::vector<int> refused =
        agreement.GatherFlags(proposal, [&] { return mine > turn && !TryForRoom(calls); });
    if (refused.empty()) return;
    turn = highest;
    for (const int rank : refused) turn = std::min(turn, daemons[rank]);
    if (mine >= turn) calls.release();
  }
}

Admission::Admission(Slabs& slabs, Agreement& agreement, Room use, Bytes size, Seconds timeout,
                     std::optional<RoomSource> promise)
    : release_(&slabs) {
  const Operation operation = use == Room::kForSlabs ? Operation::kAdmit : Operation::kClaim;
  const auto wait = slabs.NoteWait(timeout);
  if (promise) {
    const auto draw = [&] {
      slabs.ClaimRoom(use, size, {.source = *promise}, timeout);
      return false;
    };
    agreement.GatherFlags({.operation = operation}, draw, timeout);
    return;
  }
  const auto holds_memory = [&] {
    slabs.Sweep();
    return use == Room::kForSlabs && !slabs.all().empty();
  };
  AdmitTogether(agreement, operation,
                {[&](Gang gang, Seconds left) { slabs.ClaimRoom(use, size, {gang}, left); },
                 [&] { slabs.ReleaseRoom(); }, holds_memory},
                timeout);
}

}  // namespace commpool::client
