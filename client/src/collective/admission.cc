#include "client/src/collective/admission.h"

#include <algorithm>

namespace commpool::client {
namespace {

// The ranks have just met, but still reach their daemon one by one.
constexpr Seconds kLeastGangWait{0.5};

// Returns false if there is none now.
bool TryForRoom(Slabs& slabs, Room use, Bytes size) {
  try {
    slabs.ClaimRoom(use, size, {}, {});
    return true;
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
    return false;
  }
}

}  // namespace

Admission::Admission(Slabs& slabs, Agreement& agreement, Room use, Bytes size, Seconds timeout)
    : release_(&slabs) {
  const bool may_wait = timeout > Seconds::zero();
  const Proposal proposal{
      .operation = use == Room::kForSlabs ? Operation::kAdmit : Operation::kClaim,
      .layout = may_wait ? 1U : 0U};
  const auto holds_memory = [&] {
    slabs.Sweep();
    return use == Room::kForSlabs && !slabs.all().empty();
  };
  if (!agreement.GatherFlags(proposal, holds_memory).empty() || !may_wait) {
    agreement.GatherFlags(proposal, [&] {
      slabs.ClaimRoom(use, size, {}, {});
      return false;
    });
    return;
  }

  const auto wait = slabs.NoteWait(timeout);
  const Deadline deadline(timeout);
  const std::vector<std::uint64_t>& daemons = agreement.daemons();
  const std::uint64_t mine = agreement.own_daemon();
  const auto [lowest, highest] = std::ranges::minmax(daemons);
  for (std::uint64_t turn = lowest;;) {
    const auto wait_if_my_turn = [&] {
      const Gang gang{agreement.local_ranks(), agreement.rounds()};
      const Seconds least = gang.size > 1 ? kLeastGangWait : Seconds::zero();
      if (mine == turn) slabs.ClaimRoom(use, size, gang, std::max(deadline.left(), least));
      return false;
    };
    agreement.GatherFlags(proposal, wait_if_my_turn, timeout);
    if (turn == highest) return;

    const std::vector<int> refused = agreement.GatherFlags(
        proposal, [&] { return mine > turn && !TryForRoom(slabs, use, size); });
    if (refused.empty()) return;
    turn = highest;
    for (const int rank : refused) turn = std::min(turn, daemons[rank]);
    if (mine >= turn) slabs.ReleaseRoom();
  }
}

}  // namespace commpool::client
