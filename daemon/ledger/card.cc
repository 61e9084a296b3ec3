#include "daemon/ledger/card.h"

#include <algorithm>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

constexpr Bytes kLargestContext = Bytes{2} << 30;
constexpr Bytes kMostToSpare = Bytes{1} << 30;
constexpr std::size_t kMostOccupantsNamed = 4;

Bytes BytesOf(const std::map<int, Bytes>& by_pid, int pid) {
  const auto found = by_pid.find(pid);
  return found == by_pid.end() ? 0 : found->second;
}

bool IsInTheWay(const Card::Occupant& occupant, std::span<const int> pids) {
  return occupant.outside > 0 && !occupant.overlooked &&
         std::ranges::count(pids, occupant.process.pid) == 0;
}

}  // namespace

void Card::Leased::Add(const Lease& lease) {
  if (lease.is_promise()) return;
  const Holder* maker = lease.holder && lease.origin != Origin::kDaemon ? &*lease.holder : nullptr;
  if (maker != nullptr) own[maker->pid] += lease.size;
  if (lease.is_room()) return;
  bool with_maker = false;
  for (const Hold& hold : lease.holds) {
    if (maker != nullptr && hold.pid == maker->pid) {
      with_maker = true;
    } else {
      mapped[hold.pid] += lease.size;
    }
  }
  if (!with_maker) slabs += lease.size;
}

Card::Card(const CardReading& reading, const Leased& leased)
    : capacity_(reading.capacity),
      used_(reading.used),
      beyond_leases_(Left(used_, leased.all)),
      trouble_(reading.trouble) {
  if (!trouble_.empty()) return;
  Bytes listed = 0;
  Bytes in_own_leases = 0;
  Bytes own = 0;
  for (const CardProcess& process : reading.processes) {
    listed += process.used;
    own += BytesOf(leased.own, process.pid);
    in_own_leases += std::min(process.used, BytesOf(leased.own, process.pid));
  }
  // A driver may list a shared slab under its maker, or under each process that maps it. As much as
  // the card cannot hold beside the listed memory must be a part of that.
  const Bytes listed_slabs = Left(listed + leased.slabs, used_);
  Bytes unleased = Left(used_, leased.slabs + in_own_leases);
  const Bytes context = std::min(capacity_ / 8, kLargestContext);
  for (const CardProcess& process : reading.processes) {
    const Bytes covered = BytesOf(leased.own, process.pid) +
                          std::min(BytesOf(leased.mapped, process.pid), listed_slabs);
    const Bytes outside = std::min(Left(process.used, covered), unleased);
    unleased -= outside;
    outside_ += outside;
    occupants_.push_back(
        {process, outside, outside <= context && leased.clients.contains(process.pid)});
  }
  std::ranges::stable_sort(occupants_, std::greater(), &Occupant::outside);
  const Bytes rest = Left(used_, listed + Left(leased.all, own));
  unexplained_ = rest > context ? rest : 0;
}

Bytes Card::headroom() const {
  return std::max(outside_, beyond_leases_) - InTheWayOf({}) +
         std::min(capacity_ / 32, kMostToSpare);
}

Bytes Card::InTheWayOf(std::span<const int> pids) const {
  Bytes bytes = 0;
  for (const Occupant& occupant : occupants_) {
    if (IsInTheWay(occupant, pids)) bytes += occupant.outside;
  }
  return bytes;
}

Bytes Card::InTheWayFrom(int pid) const { return InTheWayOf({}) - InTheWayOf({&pid, 1}); }

std::string Card::Describe(std::span<const int> pids) const {
  std::string text;
  std::size_t count = 0;
  for (const Occupant& occupant : occupants_) {
    if (!IsInTheWay(occupant, pids) || ++count > kMostOccupantsNamed) continue;
    const std::string who =
        Cat("pid ", occupant.process.pid, " (", Printable(occupant.process.command), ") holds ",
            FormatBytes(occupant.outside));
    text += count == 1
                ? Cat(". Outside any lease, ", who, " of the card's ", FormatBytes(capacity_))
                : Cat(", ", who);
  }
  if (count > kMostOccupantsNamed)
    text += Cat(", and so do ", count - kMostOccupantsNamed, " more");
  return text;
}

}  // namespace commpool::daemon
