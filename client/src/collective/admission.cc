#include "client/src/collective/admission.h"

#include <algorithm>

namespace commpool::client {
namespace {

// The ranks have just met, but still reach their daemon one by one.
constexpr Seconds kLeastPartyWait{0.5};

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
  const Motion motion{.topic = use == Room::kForSlabs ? Topic::kAdmit : Topic::kClaim,
                      .layout = may_wait ? 1U : 0U};
  const auto holds_memory = [&] {
    slabs.Sweep();
    return use == Room::kForSlabs && !slabs.all().empty();
  };
  if (!agreement.Poll(motion, holds_memory).empty() || !may_wait) {
    agreement.Poll(motion, [&] {
      slabs.ClaimRoom(use, size, {}, {});
      return false;
    });
    return;
  }

  const auto wait = slabs.NoteWait(timeout);
  const Countdown countdown(timeout);
  const std::vector<std::uint64_t>& daemons = agreement.daemons();
  const std::uint64_t mine = agreement.own_daemon();
  const auto [lowest, highest] = std::ranges::minmax(daemons);
  for (std::uint64_t turn = lowest;;) {
    const auto wait_if_my_turn = [&] {
      const Party party{agreement.local_ranks(), agreement.rounds()};
      const Seconds least = party.size > 1 ? kLeastPartyWait : Seconds::zero();
      if (mine == turn) slabs.ClaimRoom(use, size, party, std::max(countdown.left(), least));
      return false;
    };
    agreement.Poll(motion, wait_if_my_turn, timeout);
    if (turn == highest) return;

    const std::vector<int> refused =
        agreement.Poll(motion, [&] { return mine > turn && !TryForRoom(slabs, use, size); });
    if (refused.empty()) return;
    turn = highest;
    for (const int rank : refused) turn = std::min(turn, daemons[rank]);
    if (mine >= turn) slabs.ReleaseRoom();
  }
}

}  // namespace commpool::client
