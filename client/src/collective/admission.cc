#include "client/src/collective/admission.h"

#include <algorithm>

namespace commpool::client {
namespace {

// The ranks have just met, but still reach their daemon one by one.
constexpr Seconds kLeastGangWait{0.5};

}  // namespace

Hold AdmitTogether(Agreement& agreement, Operation operation, const AskForRoom& ask,
                   Seconds timeout, const std::function<bool()>& holds_memory) {
  const bool may_wait = timeout > Seconds::zero();
  const Proposal proposal{.operation = operation, .layout = may_wait ? 1U : 0U};
  Hold room;
  if (!agreement.GatherFlags(proposal, holds_memory).empty() || !may_wait) {
    agreement.Gather(proposal, [&] { room = ask({}, {}); });
    return room;
  }

  const Deadline deadline(timeout);
  const std::vector<std::uint64_t>& daemons = agreement.daemons();
  const std::uint64_t mine = agreement.own_daemon();
  const auto [lowest, highest] = std::ranges::minmax(daemons);
  for (std::uint64_t awaited = lowest;;) {
    const auto wait_if_mine = [&] {
      const Gang gang{agreement.local_ranks(), agreement.ticket()};
      const Seconds least = gang.size > 1 ? kLeastGangWait : Seconds::zero();
      if (mine == awaited) room = ask(gang, std::max(deadline.left(), least));
    };
    agreement.Gather(proposal, wait_if_mine, timeout);
    if (awaited == highest) return room;

    const std::vector<int> refused = agreement.GatherFlags(proposal, [&] {
      try {
        if (mine > awaited) room = ask({}, {});
        return false;
      } catch (const Failure& failure) {
        if (failure.code() != Code::kOutOfMemory) throw;
        return true;
      }
    });
    if (refused.empty()) return room;
    awaited = highest;
    for (const int rank : refused) awaited = std::min(awaited, daemons[rank]);
    if (mine >= awaited) room = {};
  }
}

}  // namespace commpool::client
