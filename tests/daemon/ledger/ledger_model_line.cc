// Fairness: every admission, refusal and wait needs a reason.
#include <algorithm>

#include "tests/daemon/ledger/ledger_invariants.h"
#include "tests/daemon/ledger/ledger_model.h"

namespace commpool::daemon {
namespace {

using Entry = LedgerModel::Entry;
using Members = std::vector<const Entry*>;

Bytes Need(const Members& gang, const Entry& like, bool of_tenant) {
  Bytes need = 0;
  for (const Entry* member : gang) {
    if (member->pool == like.pool && (!of_tenant || member->tenant == like.tenant)) {
      need += member->size;
    }
  }
  return need;
}

bool Meet(const Members& some, const Members& others, bool in_tenant) {
  return std::ranges::any_of(some, [&](const Entry* one) {
    return std::ranges::any_of(others, [&](const Entry* other) {
      return one->pool == other->pool && (!in_tenant || one->tenant == other->tenant);
    });
  });
}

}  // namespace

LedgerModel::Members LedgerModel::GangOf(const Entry& entry) const {
  if (entry.order == 0 || entry.gang.size <= 1) return {&entry};
  Members gang;
  for (const auto& [id, other] : entries_) {
    if (other.order == entry.order) gang.push_back(&other);
  }
  return gang;
}

std::optional<Bytes> LedgerModel::QuotaOf(const Entry& entry) const {
  std::optional<Bytes> own;
  std::optional<Bytes> anyones;
  for (const Rules* rules : {&options_.rules, &live_}) {
    for (const auto& [key, quota] : rules->quotas) {
      if (key.first != NameOf(entry.pool)) continue;
      if (key.second == entry.tenant) own = quota;
      if (key.second == "*") anyones = quota;
    }
  }
  return own ? own : anyones;
}

bool LedgerModel::Shut(const Entry& entry) const {
  const auto state = live_.states.find(NameOf(entry.pool));
  return state != live_.states.end() && state->second != PoolState::kOpen &&
         (state->second == PoolState::kClosed || !entry.from_holder);
}

// Both ask of a gang that has been admitted whether it went over, and of others whether it would.
bool LedgerModel::OverQuota(const Members& gang, bool with_refused) const {
  return std::ranges::any_of(gang, [&](const Entry* member) {
    const std::optional<Bytes> quota = member->size > 0 ? QuotaOf(*member) : std::nullopt;
    const Bytes more = member->now.admitted ? 0 : Need(gang, *member, /*of_tenant=*/true);
    return quota && Charged(member->pool, &member->tenant, with_refused) + more > *quota;
  });
}

bool LedgerModel::OverLimit(const Members& gang) const {
  return std::ranges::any_of(gang, [&](const Entry* member) {
    const Bytes more = member->now.admitted ? 0 : Need(gang, *member, /*of_tenant=*/false);
    return member->size > 0 &&
           Charged(member->pool, nullptr) + more > options_.pools[Number(member->pool)].limit;
  });
}

bool LedgerModel::NeverFits(const Members& gang) const {
  return std::ranges::any_of(gang, [&](const Entry* member) {
    const auto need = [&](bool of_tenant) {
      return std::max(Need(gang, *member, of_tenant), member->for_slab);
    };
    return need(false) > options_.pools[Number(member->pool)].limit ||
           need(true) > QuotaOf(*member).value_or(kMaxSize);
  });
}

// The latest version stays until the next is published.
bool LedgerModel::NoRoomForTwo(const Entry& request) const {
  const Bytes room =
      std::min(options_.pools[Number(request.pool)].limit, QuotaOf(request).value_or(kMaxSize));
  return request.version && std::ranges::any_of(entries_, [&](const auto& each) {
           const Entry& latest = each.second;
           return latest.version && latest.published && latest.pool == request.pool &&
                  latest.tenant == request.tenant && latest.name == request.name &&
                  latest.size + request.size > room;
         });
}

// One event can have several steps. `as_it_was` keeps those who have left the line during it, so
// that a gang counts as at its quota if it may have been at any step.
std::vector<LedgerModel::Place> LedgerModel::Line(bool as_it_was) const {
  std::map<std::uint64_t, Members> by_order;
  for (const auto& [id, entry] : entries_) {
    const bool waits = entry.stage == Stage::kWaiting && (as_it_was || !entry.now.over);
    if (entry.order != 0 && (waits || (as_it_was && entry.now.admitted))) {
      by_order[entry.order].push_back(&entry);
    }
  }
  for (const auto& [id, entry] : kept_) by_order[entry.order].push_back(&entry);
  std::vector<Place> line;
  for (auto& [order, members] : by_order) {
    Place place{std::move(members)};
    place.at_quota =
        OverQuota(place.members, as_it_was) || std::ranges::any_of(line, [&](const Place& ahead) {
          return ahead.at_quota && Meet(ahead.members, place.members, true);
        });
    line.push_back(std::move(place));
  }
  return line;
}

// What those who came after the waiter hold in its pool, or else those who came before it.
Bytes LedgerModel::HeldSince(const Entry& waiter, bool later) const {
  Bytes bytes = 0;
  for (const auto& [id, entry] : entries_) {
    const bool charged = entry.stage >= Stage::kAdmitted && !entry.now.refused && !Abandoned(entry);
    if (charged && entry.pool == waiter.pool && (entry.since > waiter.order) == later) {
      bytes += entry.size;
    }
  }
  return bytes;
}

bool LedgerModel::WaitsForEarlier(const Members& waiter) const {
  return std::ranges::any_of(waiter, [&](const Entry* member) {
    const Bytes need = Need(waiter, *member, /*of_tenant=*/false);
    return HeldSince(*member, /*later=*/false) + need > options_.pools[Number(member->pool)].limit;
  });
}

// Whether one who came before the waiter needs this: its asker, or a reader of its name.
bool LedgerModel::FinishesWork(const Entry& request, const Members& waiter) const {
  std::vector<SessionId> needers;
  if (request.asker) needers.push_back(*request.asker);
  for (const auto& [id, open] : entries_) {
    const bool reads = open.stage == Stage::kOpening && open.pool == request.pool &&
                       open.name == request.name && !open.now.over;
    if (reads && Sees(open.tenant, request.tenant)) {
      const std::vector<LeaseId> ids = Meanings(open.pool, open.tenant, open.name);
      if (request.version || request.now.admitted ||
          (ids.size() == 1 && &entries_.at(ids[0]) == &request)) {
        needers.push_back(*open.asker);
      }
    }
  }
  return std::ranges::any_of(needers, [&](SessionId session) {
    return std::ranges::any_of(waiter, [&](const Entry* one) { return HeldBefore(session, *one); });
  });
}

// Nobody waits on someone who waits on them, and room that the first in line cannot use is used.
bool LedgerModel::MustBeLetPast(const Members& gang, const Members& waiter) const {
  return std::ranges::all_of(gang, [&](const Entry* request) {
    const auto rival = std::ranges::find(waiter, request->pool, &Entry::pool);
    if (rival == waiter.end() || (request->grows && request->since < waiter[0]->order)) return true;
    const Bytes both = Need(gang, *request, false) + Need(waiter, *request, false);
    const bool spared =
        HeldSince(**rival, /*later=*/true) + both <= options_.pools[Number(request->pool)].limit;
    return WaitsForEarlier(waiter) && (spared || FinishesWork(*request, waiter));
  });
}

bool LedgerModel::HasToWait(const Members& gang, const std::vector<Place>& line) const {
  if (gang[0]->order == 0) return true;
  if (gang[0]->now.paid) return false;
  if (OverLimit(gang) || OverQuota(gang, /*with_refused=*/false)) return true;
  std::set<PoolId> led;  // The pools whose first in line has been found.
  for (const Place& ahead : line) {
    if (ahead.members[0]->order >= gang[0]->order) break;
    const bool sure_of_quota = OverQuota(ahead.members, /*with_refused=*/false);
    if (ahead.at_quota && Meet(ahead.members, gang, /*in_tenant=*/true)) return true;
    if (sure_of_quota) continue;
    const bool first = std::ranges::any_of(ahead.members, [&](const Entry* member) {
      return !led.contains(member->pool) && Meet({member}, gang, /*in_tenant=*/false);
    });
    if (first && !MustBeLetPast(gang, ahead.members)) return true;
    if (ahead.at_quota) continue;
    for (const Entry* member : ahead.members) led.insert(member->pool);
  }
  return false;
}

// Empty if there is no reason.
std::string_view LedgerModel::WhyRefused(const Entry& entry, const std::vector<Place>& line) const {
  const Code code = entry.now.refused.value();
  const bool waited = entry.stage == Stage::kWaiting;
  const Members gang = waited ? GangOf(entry) : Members{&entry};
  for (const Entry* member : gang) {
    if (member->now.may_fail == code) return member == &entry ? member->now.why : "a peer left";
    if (code == Code::kTimeout && !member->now.fresh && member->deadline <= now_) {
      return entry.stage == Stage::kAdmitted ? "the driver hung" : "timed out";
    }
  }
  if (entry.stage == Stage::kOpening) return WhyNotOpened(entry);
  if (!waited) return "";
  if (code == Code::kFailedPrecondition && entry.for_slab != 0) return "a top-up gave way";
  for (const Entry* member : gang) {
    if (code == Code::kUnavailable && Shut(*member)) return "the pool is draining";
    if (code != Code::kOutOfMemory || !member->now.fresh || !HasToWait(gang, line)) continue;
    if (member->deadline <= now_) return "may not wait";
    const auto use = uses_.find(member->tenant);
    if (use != uses_.end() && use->second.waiters >= options_.limits.waiters) {
      return "too many waiters";
    }
  }
  if (code != Code::kOutOfMemory || entry.now.paid) return "";
  if (NeverFits(gang)) return "could never fit";
  return NoRoomForTwo(entry) ? "no room for two versions" : "";
}

std::string_view LedgerModel::WhyNotOpened(const Entry& entry) const {
  const Code code = entry.now.refused.value();
  if (code == Code::kUnavailable && Shut(entry)) return "the pool is draining";
  const TenantUse use = uses_.at(entry.tenant);
  for (const auto& [id, lease] : entries_) {
    if (!lease.granted() || !(lease.linked || lease.now.unnamed) || lease.pool != entry.pool ||
        lease.name != entry.name || !Sees(entry.tenant, lease.tenant)) {
      continue;
    }
    if (code == Code::kUnavailable && lease.now.unnamed && !lease.version)
      return "the name was taken away";
    if (code == Code::kFailedPrecondition && !Suits(lease, entry.mode)) return "the wrong kind";
    if (code == Code::kOutOfMemory && use.leases + opened_ >= options_.limits.leases) {
      return "too many opened";
    }
  }
  if (!entry.now.fresh) return "";
  if (code == Code::kOutOfMemory && use.waiters >= options_.limits.waiters) {
    return "too many waiters";
  }
  const std::vector<LeaseId> ids = Meanings(entry.pool, entry.tenant, entry.name);
  const bool there =
      ids.size() == 1 && entries_.at(ids[0]).published && !entries_.at(ids[0]).TooOldFor(entry);
  return code == Code::kNotFound && entry.deadline <= now_ && !there ? "no such name" : "";
}

void LedgerModel::CheckAdmission(LeaseId id, const Entry& entry) {
  const Members gang = GangOf(entry);
  Require(entry.order != 0 && gang.size() == std::max(entry.gang.size, 1U) &&
              std::ranges::all_of(gang, [](const Entry* member) { return member->now.admitted; }),
          "request ", Number(id), " was admitted without its whole party");
  Require(!Shut(entry), "request ", Number(id), " entered a draining pool");
  const bool over = OverLimit(gang) || OverQuota(gang, /*with_refused=*/false);
  if (entry.now.paid) {
    if (over) seen_.insert("admitted: paid for, though over");
    return;
  }
  Require(!over, "request ", Number(id), " was admitted past a limit or a quota");
  if (gang.size() > 1) seen_.insert("admitted: a party");
  if (!entry.now.fresh) seen_.insert("admitted: after a wait");
  for (const Place& ahead : Line(/*as_it_was=*/true)) {
    const Entry& first = *ahead.members[0];
    if (first.order >= entry.order || !Meet(ahead.members, {&entry}, /*in_tenant=*/false)) continue;
    if (ahead.at_quota) seen_.insert("admitted: past one at quota");
    // Whoever was first in line when it passed is then not known.
    if (ahead.at_quota || first.now.admitted || first.now.over) return;
    return CheckPassing(id, entry, ahead.members);
  }
}

// Those who pass the first in line together hold only what it does not need, but for a holder that
// is finishing its work.
void LedgerModel::CheckPassing(LeaseId id, const Entry& entry, const Members& first) {
  if (entry.size == 0) return;
  if ((entry.grows && entry.since < first[0]->order) || FinishesWork(entry, first)) {
    seen_.insert("admitted: a holder, out of order");
    return;
  }
  const Entry& rival = **std::ranges::find(first, entry.pool, &Entry::pool);
  const Bytes room = options_.pools[Number(entry.pool)].limit - Need(first, entry, false);
  Bytes passers = HeldSince(rival, /*later=*/true);
  for (const auto& [other_id, other] : entries_) {
    const bool after = other.now.admitted && other.pool == entry.pool && &other != &entry;
    if (after && other.since > rival.order && other.order != entry.order) passers -= other.size;
  }
  Require(passers <= room, "request ", Number(id), " has taken room from the first in line");
  seen_.insert("admitted: as backfill");
}

void LedgerModel::CheckRequests(const Ledger& ledger) {
  const std::vector<Place> line = Line(/*as_it_was=*/false);
  std::size_t waiting = 0;
  for (const auto& [id, entry] : entries_) {
    if (entry.now.admitted) CheckAdmission(id, entry);
    if (entry.now.refused) {
      const std::string_view why = WhyRefused(entry, line);
      Require(!why.empty(), "request ", Number(id), " was refused for no reason, with code ",
              static_cast<int>(*entry.now.refused));
      seen_.insert(why);
    }
    Require(!entry.now.must_be_answered || entry.now.over, "request ", Number(id),
            " should have been refused: ", entry.now.why);
    if (entry.granted() || entry.now.over) continue;
    Require(now_ < entry.deadline, "request ", Number(id), " is past its deadline");
    if (entry.stage == Stage::kAdmitted) continue;

    ++waiting;
    Require(ledger.waiters().contains(id), "request ", Number(id), " will never be answered");
    if (entry.stage == Stage::kOpening) {
      const std::vector<LeaseId> ids = Meanings(entry.pool, entry.tenant, entry.name);
      const auto ready = [&](LeaseId lease) {
        return entries_.at(lease).published && entries_.at(lease).has_slab &&
               !entries_.at(lease).TooOldFor(entry);
      };
      Require(ids.empty() || !std::ranges::all_of(ids, ready), "request ", Number(id),
              " waits for a name that is published");
    } else if (entry.order != 0) {
      const Members gang = GangOf(entry);
      Require(gang.size() == std::max(entry.gang.size, 1U) &&
                  std::ranges::none_of(gang, [](const Entry* member) { return member->now.over; }),
              "request ", Number(id), " waits without its party");
      Require(!Shut(entry) && !NeverFits(gang) && !(entry.now.fresh && NoRoomForTwo(entry)),
              "request ", Number(id), " waits in vain");
      Require(HasToWait(gang, line), "request ", Number(id), " waits for no reason");
    }
  }
  Require(waiting == ledger.waiters().size(), "the ledger has a waiter too many");
}

}  // namespace commpool::daemon
