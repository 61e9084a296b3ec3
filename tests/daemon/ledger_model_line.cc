// Fairness: every admission, refusal and wait needs a reason.
#include <algorithm>

#include "tests/daemon/ledger_invariants.h"
#include "tests/daemon/ledger_model.h"

namespace commpool::daemon {
namespace {

using Entry = LedgerModel::Entry;
using Members = std::vector<const Entry*>;

Bytes Need(const Members& party, const Entry& like, bool of_tenant) {
  Bytes need = 0;
  for (const Entry* member : party) {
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

bool Passes(const Members& party) { return std::ranges::all_of(party, &Entry::passes); }

}  // namespace

LedgerModel::Members LedgerModel::PartyOf(const Entry& entry) const {
  if (entry.turn == 0 || entry.party.size <= 1) return {&entry};
  Members party;
  for (const auto& [id, other] : entries_) {
    if (other.turn == entry.turn) party.push_back(&other);
  }
  return party;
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

// Both ask of a party that has been admitted whether it went over, and of others whether it would.
bool LedgerModel::OverQuota(const Members& party, bool with_refused) const {
  return std::ranges::any_of(party, [&](const Entry* member) {
    const std::optional<Bytes> quota = member->size > 0 ? QuotaOf(*member) : std::nullopt;
    const Bytes more = member->now.admitted ? 0 : Need(party, *member, /*of_tenant=*/true);
    return quota && Charged(member->pool, &member->tenant, with_refused) + more > *quota;
  });
}

bool LedgerModel::OverLimit(const Members& party) const {
  return std::ranges::any_of(party, [&](const Entry* member) {
    const Bytes more = member->now.admitted ? 0 : Need(party, *member, /*of_tenant=*/false);
    return member->size > 0 &&
           Charged(member->pool, nullptr) + more > options_.pools[Number(member->pool)].limit;
  });
}

bool LedgerModel::NeverFits(const Members& party) const {
  return std::ranges::any_of(party, [&](const Entry* member) {
    return Need(party, *member, /*of_tenant=*/false) > options_.pools[Number(member->pool)].limit ||
           Need(party, *member, /*of_tenant=*/true) > QuotaOf(*member).value_or(kMaxSize);
  });
}

// One event can have several steps. `as_it_was` keeps those who have left the line during it, so
// that a party counts as at its quota if it may have been at any step.
std::vector<LedgerModel::Place> LedgerModel::Line(bool as_it_was) const {
  std::map<std::uint64_t, Members> by_turn;
  for (const auto& [id, entry] : entries_) {
    const bool waits = entry.stage == Stage::kWaiting && (as_it_was || !entry.now.over);
    if (entry.turn != 0 && (waits || (as_it_was && entry.now.admitted))) {
      by_turn[entry.turn].push_back(&entry);
    }
  }
  std::vector<Place> line;
  for (auto& [turn, members] : by_turn) {
    Place place{std::move(members)};
    place.passes = Passes(place.members);
    place.at_quota = OverQuota(place.members, as_it_was) ||
                     (!place.passes && std::ranges::any_of(line, [&](const Place& ahead) {
                       return ahead.at_quota && Meet(ahead.members, place.members, true);
                     }));
    line.push_back(std::move(place));
  }
  return line;
}

bool LedgerModel::HasToWait(const Members& party, const std::vector<Place>& line) const {
  if (party[0]->turn == 0) return true;
  if (party[0]->now.paid) return false;
  if (OverLimit(party) || OverQuota(party, /*with_refused=*/false)) return true;
  return !Passes(party) && std::ranges::any_of(line, [&](const Place& ahead) {
    return ahead.members[0]->turn < party[0]->turn && Meet(ahead.members, party, ahead.at_quota);
  });
}

// Empty if there is no reason.
std::string_view LedgerModel::WhyRefused(const Entry& entry, const std::vector<Place>& line) const {
  const Code code = entry.now.refused.value();
  const bool waited = entry.stage == Stage::kWaiting;
  const Members party = waited ? PartyOf(entry) : Members{&entry};
  for (const Entry* member : party) {
    if (member->now.may_fail == code) return member == &entry ? member->now.why : "a peer left";
    if (code == Code::kTimeout && !member->now.fresh && member->deadline <= now_) {
      return entry.stage == Stage::kAdmitted ? "the driver hung" : "timed out";
    }
  }
  if (entry.stage == Stage::kOpening) return WhyNotOpened(entry);
  if (!waited) return "";
  for (const Entry* member : party) {
    if (code == Code::kUnavailable && Shut(*member)) return "the pool is draining";
    if (code != Code::kOutOfMemory || !member->now.fresh || !HasToWait(party, line)) continue;
    if (member->deadline <= now_) return "may not wait";
    const auto use = uses_.find(member->tenant);
    if (use != uses_.end() && use->second.waiters >= options_.limits.waiters) {
      return "too many waiters";
    }
  }
  return code == Code::kOutOfMemory && !entry.now.paid && NeverFits(party) ? "could never fit" : "";
}

std::string_view LedgerModel::WhyNotOpened(const Entry& entry) const {
  const Code code = entry.now.refused.value();
  const TenantUse use = uses_.at(entry.tenant);
  for (const auto& [id, lease] : entries_) {
    if (!lease.granted() || !(lease.linked || lease.now.unnamed) || lease.pool != entry.pool ||
        lease.name != entry.name || !Sees(entry.tenant, lease.tenant)) {
      continue;
    }
    if (code == Code::kUnavailable && lease.now.unnamed) return "the name was taken away";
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
  const bool there = ids.size() == 1 && entries_.at(ids[0]).published;
  return code == Code::kNotFound && entry.deadline <= now_ && !there ? "no such name" : "";
}

void LedgerModel::CheckAdmission(LeaseId id, const Entry& entry) {
  const Members party = PartyOf(entry);
  Require(entry.turn != 0 && party.size() == std::max(entry.party.size, 1U) &&
              std::ranges::all_of(party, [](const Entry* member) { return member->now.admitted; }),
          "request ", Number(id), " was admitted without its whole party");
  Require(!Shut(entry), "request ", Number(id), " entered a draining pool");
  const bool over = OverLimit(party) || OverQuota(party, /*with_refused=*/false);
  if (entry.now.paid) {
    if (over) seen_.insert("admitted: paid for, though over");
    return;
  }
  Require(!over, "request ", Number(id), " was admitted past a limit or a quota");
  if (party.size() > 1) seen_.insert("admitted: a party");
  if (!entry.now.fresh) seen_.insert("admitted: after a wait");
  for (const Place& ahead : Line(/*as_it_was=*/true)) {
    const Entry& first = *ahead.members[0];
    if (first.turn >= entry.turn || first.now.admitted || first.now.over ||
        !Meet(ahead.members, party, /*in_tenant=*/false)) {
      continue;
    }
    Require(Passes(party) || !Meet(ahead.members, party, ahead.at_quota), "request ", Number(id),
            " has passed an earlier one");
    seen_.insert(Passes(party) ? "admitted: a holder, out of turn" : "admitted: past one at quota");
  }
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
        return entries_.at(lease).published && entries_.at(lease).has_slab;
      };
      Require(ids.empty() || !std::ranges::all_of(ids, ready), "request ", Number(id),
              " waits for a name that is published");
    } else if (entry.turn != 0) {
      const Members party = PartyOf(entry);
      Require(party.size() == std::max(entry.party.size, 1U) &&
                  std::ranges::none_of(party, [](const Entry* member) { return member->now.over; }),
              "request ", Number(id), " waits without its party");
      Require(!Shut(entry) && !NeverFits(party), "request ", Number(id), " waits in vain");
      Require(HasToWait(party, line), "request ", Number(id), " waits for no reason");
    }
  }
  Require(waiting == ledger.waiters().size(), "the ledger has a waiter too many");
}

}  // namespace commpool::daemon
