#include "daemon/ledger/queue.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

namespace commpool::daemon {
namespace {

// What a request that is sent again has in common with the first.
auto IdentityOf(const RoomRequest& request) {
  const Lease& lease = request.lease;
  return std::tie(lease.holder->pid, lease.tenant, lease.pool, lease.kind, lease.size, lease.name,
                  lease.group.id, lease.group.rank, request.priority);
}

}  // namespace

std::vector<Queue::Need> Queue::Needs(const Requests& requests) {
  const bool gradual = std::ranges::all_of(requests, &RoomRequest::gradual);
  std::map<Lane, Need> by_tenant;
  std::map<PoolId, Bytes> by_pool;
  std::vector<int> pids;
  for (const RoomRequest* request : requests) {
    const Lease& lease = request->lease;
    Need& need = by_tenant[{lease.pool, lease.tenant}];
    need.of_tenant += lease.size;
    need.kept += request->kept;
    need.sole |= lease.sole;
    by_pool[lease.pool] += lease.size;
    if (lease.holder) pids.push_back(lease.holder->pid);
  }
  std::vector<Need> needs;
  needs.reserve(by_tenant.size());
  for (const auto& [lane, need] : by_tenant) {
    needs.push_back({lane.first, lane.second, by_pool[lane.first], need.of_tenant, gradual,
                     need.kept, need.sole, Obstacle::kNone, pids});
  }
  return needs;
}

// Lazy holders also make way for the card's headroom, as far as they can.
Bytes Queue::LimitOf(const Need& need) const {
  const Pool& pool = pools_[Number(need.pool)];
  const Card& card = pool.card();
  const Bytes limit = pool.LimitFor(need.pids);
  if (card.capacity() == 0) return limit;
  const Bytes roomy = Left(card.capacity(), card.InTheWayOf(need.pids) + card.headroom());
  if (roomy >= limit) return limit;
  const Bytes staying = pool.held() - pool.leaving() - Left(Lendable(pool, ""), need.kept);
  return std::min(limit, std::max(roomy, staying + need.of_pool));
}

Obstacle Queue::Fit(const Need& need) const {
  const Pool& pool = pools_[Number(need.pool)];
  if (need.WaitsForSole(pool)) return Obstacle::kRoom;
  if (need.of_tenant == 0) return Obstacle::kNone;
  const std::optional<Bytes> quota = policy_.QuotaOf(pool.spec().name, need.tenant);
  if (quota && pool.ChargedTo(need.tenant) + need.of_tenant > *quota) return Obstacle::kQuota;
  const Bytes limit = LimitOf(need);
  const bool fits =
      need.gradual ? pool.WillHaveRoom(need.of_pool, limit) : pool.HasRoom(need.of_pool, limit);
  return fits ? Obstacle::kNone : Obstacle::kRoom;
}

// Nullopt if the lazy claims of others would not make it up.
std::optional<Shortfall> Queue::ShortfallOf(const Entry& entry, const Need& need) const {
  const Pool& pool = pools_[Number(need.pool)];
  if (need.WaitsForSole(pool)) return std::nullopt;
  Shortfall lack{need.pool, need.tenant};
  lack.of_pool = Left(pool.held() - pool.leaving() + need.of_pool, LimitOf(need));
  if (const std::optional<Bytes> quota = policy_.QuotaOf(pool.spec().name, need.tenant)) {
    lack.of_quota =
        Left(pool.ChargedTo(need.tenant) - pool.LeavingOf(need.tenant) + need.of_tenant, *quota);
  }
  if (lack.of_pool > Left(Lendable(pool, ""), need.kept) ||
      lack.of_quota > Left(Lendable(pool, need.tenant), need.kept)) {
    return std::nullopt;
  }
  lack.waiters.assign(entry.members.begin(), entry.members.end());
  return lack;
}

// What its own processes hold in leases does not end while it waits.
Bytes Queue::LeastRoom(const Need& need) const {
  const Pool& pool = pools_[Number(need.pool)];
  Bytes own = 0;
  for (const int pid : std::set(need.pids.begin(), need.pids.end()))
    own += pool.totals().OfProcess(pid);
  for (const auto& [id, claim] : pool.lazy()) {
    if (std::ranges::count(need.pids, claim->holds.front().pid) > 0) own = Left(own, claim->size);
  }
  return need.of_pool + need.kept + own;
}

bool Queue::IsShutOut(const Entry& entry) const {
  return std::ranges::any_of(entry.needs, [this](const Need& need) {
    const Pool& pool = pools_[Number(need.pool)];
    const Bytes limit = pool.LimitFor(need.pids);
    return limit < pool.spec().limit && need.of_pool > 0 && LeastRoom(need) > limit;
  });
}

const RoomRequest* Queue::FindDeadlock() const {
  std::vector<const Entry*> stuck;
  for (const auto& [position, entry] : line_) {
    if (!entry.kept && IsShutOut(entry)) stuck.push_back(&entry);
  }
  // Whoever would fit beside the processes that are stuck can hope, and is not among them.
  for (std::size_t before = 0; !stuck.empty() && before != stuck.size();) {
    before = stuck.size();
    std::set<int> pids;
    for (const Entry* entry : stuck)
      pids.insert(entry->needs.front().pids.begin(), entry->needs.front().pids.end());
    const auto fits = [&](const Need& need) {
      const Card& card = pools_[Number(need.pool)].card();
      Bytes staying = 0;
      for (const int pid : pids) {
        if (std::ranges::count(need.pids, pid) == 0) staying += card.InTheWayFrom(pid);
      }
      return staying == 0 || staying + LeastRoom(need) <= card.capacity();
    };
    std::erase_if(stuck,
                  [&](const Entry* entry) { return std::ranges::all_of(entry->needs, fits); });
  }
  // One that holds nothing in anyone's way only waits for the others, and its end would not help.
  const auto blocks = [this](const RoomRequest* request) {
    return std::ranges::any_of(pools_, [&](const Pool& pool) {
      return request->lease.holder && pool.card().InTheWayFrom(request->lease.holder->pid) > 0;
    });
  };
  std::erase_if(stuck,
                [&](const Entry* entry) { return std::ranges::none_of(entry->members, blocks); });
  return stuck.empty() ? nullptr : stuck.back()->members.front();
}

void Queue::Resize(LeaseId request) {
  Entry& entry = *entry_of_.at(request);
  entry.needs = Needs(entry.members);
  stale_ = true;
}

void Queue::PutFirst(LeaseId request) {
  auto node = line_.extract(entry_of_.at(request)->position());
  node.mapped().ahead = ++put_first_;
  node.key() = node.mapped().position();
  line_.insert(std::move(node));
  stale_ = true;
}

std::vector<Queue::Requests> Queue::Line() const {
  std::vector<Requests> line;
  for (const auto& [position, entry] : line_) {
    if (!entry.kept) line.push_back(entry.members);
  }
  return line;
}

void Queue::Add(RoomRequest& request, Gang gang) {
  if (gang.size <= 1) return Join({.size = 1, .members = {&request}});
  const GangKey key{request.lease.group.id, gang.ticket};
  Entry& entry = gathering_.try_emplace(key, Entry{key, gang.size}).first->second;
  entry.members.push_back(&request);
  entry_of_[request.lease.id] = &entry;
  if (entry.members.size() >= entry.size) Join(std::move(gathering_.extract(key).mapped()));
}

void Queue::Join(Entry entry) {
  entry.priority = std::ranges::max(entry.members, {}, &RoomRequest::priority)->priority;
  for (RoomRequest* member : entry.members) member->priority = entry.priority;
  const RoomRequest* before = FindKeptPlace(entry.members);
  entry.place = before != nullptr ? before->lease.place : entry.members.back()->lease.id;
  const Position position = entry.position();
  if (const auto kept = line_.extract(position)) {
    for (const RoomRequest* waiter : kept.mapped().members) {
      kept_.erase(changed_.emplace_back(waiter->lease.id));
    }
  }
  stale_ |= before != nullptr || position < walked_to_;
  entry.needs = Needs(entry.members);
  Entry& placed = line_.emplace(position, std::move(entry)).first->second;
  for (RoomRequest* member : placed.members) {
    if (!member->grows) member->lease.place = placed.place;
    entry_of_[member->lease.id] = &placed;
    changed_.push_back(member->lease.id);
  }
}

// The earliest, or null if there is none.
const RoomRequest* Queue::FindKeptPlace(const Requests& members) const {
  const RoomRequest& request = *members.front();
  if (!request.lease.holder) return nullptr;
  const RoomRequest* found = nullptr;
  for (const auto& [id, waiter] : kept_) {
    const bool earlier = found == nullptr || waiter.lease.place < found->lease.place;
    if (earlier && IdentityOf(waiter) == IdentityOf(request)) found = &waiter;
  }
  return found;
}

Queue::Requests Queue::Remove(LeaseId request) {
  Entry& entry = *entry_of_.at(request);
  if (entry.place == LeaseId{}) {
    const auto member = std::ranges::find(entry.members, request,
                                          [](const RoomRequest* each) { return each->lease.id; });
    Requests removed = {*member};
    entry.members.erase(member);
    entry_of_.erase(request);
    if (entry.members.empty()) gathering_.erase(GangKey(entry.key));
    return removed;
  }
  stale_ = true;
  shortfalls_.clear();
  Requests removed = std::move(line_.extract(entry.position()).mapped().members);
  for (const RoomRequest* member : removed) entry_of_.erase(member->lease.id);
  return removed;
}

void Queue::KeepPlace(RoomRequest waiter) {
  const LeaseId id = waiter.lease.id;
  RoomRequest& kept = kept_[id] = std::move(waiter);
  const Entry empty{.place = kept.lease.place, .priority = kept.priority, .kept = true};
  Entry& entry = line_.try_emplace(empty.position(), empty).first->second;
  entry.members.push_back(&kept);
  entry.needs = Needs(entry.members);
}

void Queue::DropKeptPlaces() {
  for (const auto& [id, waiter] : kept_) {
    line_.erase(Entry{.place = waiter.lease.place, .priority = waiter.priority}.position());
    changed_.push_back(id);
    stale_ = true;
  }
  kept_.clear();
}

Queue::Requests Queue::Admit() {
  Requests admitted;
  if (line_.empty()) return admitted;
  do {
    const auto changes = Changes();
    if (std::exchange(stale_, false) || changes_seen_ != changes) {
      walked_to_ = kBeforeAll;
      firsts_.clear();
      shortfalls_.clear();
    }
    changes_seen_ = changes;
    for (auto next = line_.upper_bound(walked_to_); next != line_.end();) {
      Entry& entry = (next++)->second;
      walked_to_ = entry.position();
      const Pass pass = Judge(entry);
      if (pass == Pass::kNo) continue;
      std::ranges::copy(Admit(entry, pass), std::back_inserter(admitted));
      for (auto& [lane, first] : firsts_) first.room.reset();
    }
    // An admission may have put an earlier waiter over its quota, and so out of others' way.
  } while (stale_);
  return admitted;
}

Queue::Requests Queue::Admit(Entry& entry, Pass pass) {
  const LeaseId place = PlaceAsHolder(entry);
  Requests members = Remove(entry.members.front()->lease.id);
  for (RoomRequest* member : members) {
    if (!member->grows) member->lease.place = place;
    member->lease.skipped |= pass == Pass::kBySkipping;
    pools_[Number(member->lease.pool)].Admit(*member);
  }
  return members;
}

Queue::Requests Queue::AdmitAnyway(LeaseId request) {
  firsts_.clear();
  return Admit(*entry_of_.at(request), Pass::kYes);
}

// Backfill tells by their places whether a holder came before a waiter. So one that goes ahead by
// its priority is made to have come before those behind it, and one that passes a higher priority
// to have come after that.
LeaseId Queue::PlaceAsHolder(const Entry& entry) const {
  std::uint64_t place = Number(entry.place);
  const Position lower{entry.position().first + 1, LeaseId{}};
  for (auto behind = line_.lower_bound(lower); behind != line_.end(); ++behind) {
    place = std::min(place, std::max<std::uint64_t>(Number(behind->second.place), 2) - 1);
  }
  for (const auto& [lane, first] : firsts_) {
    if (first.entry->priority > entry.priority)
      place = std::max(place, Number(first.entry->place) + 1);
  }
  return LeaseId{place};
}

Queue::Requests Queue::FirstIn(PoolId pool) const {
  for (const auto& [position, entry] : line_) {
    if (std::ranges::count(entry.needs, pool, &Need::pool) > 0) return entry.members;
  }
  return {};
}

bool Queue::IsAheadOfAll(const RoomRequest& request) const {
  if (!request.grows) return line_.empty();
  return std::none_of(
      line_.begin(), line_.lower_bound({0, request.lease.place}), [&](const auto& entry) {
        return std::ranges::count(entry.second.needs, request.lease.pool, &Need::pool) > 0;
      });
}

Obstacle Queue::ObstacleOf(const Lease& request) const {
  for (const Need& need : entry_of_.at(request.id)->needs) {
    const bool own = need.pool == request.pool && need.tenant == request.tenant;
    if (own && need.obstacle != Obstacle::kNone) return need.obstacle;
  }
  return Obstacle::kPeers;
}

std::uint32_t Queue::Missing(LeaseId request) const {
  const Entry& entry = *entry_of_.at(request);
  return entry.size - entry.members.size();
}

// If the entry must wait, notes why, and makes it the first in each of its lanes that has none.
Queue::Pass Queue::Judge(Entry& entry) {
  Pass verdict = entry.kept ? Pass::kNo : Pass::kYes;
  bool tenants_affair = false;
  std::vector<Shortfall> lacks;
  entry.due = !entry.kept;
  for (Need& need : entry.needs) {
    const auto pass = [&](const Lane& lane) {
      const auto first = firsts_.find(lane);
      return first == firsts_.end() ? Pass::kYes : MayPass(entry, need, lane, first->second);
    };
    need.obstacle = Fit(need);
    const Pass in_tenant = pass({need.pool, need.tenant});
    tenants_affair |= in_tenant == Pass::kNo || need.obstacle == Obstacle::kQuota;
    if (need.obstacle != Obstacle::kNone) {
      verdict = Pass::kNo;
      std::optional<Shortfall> lack = entry.due ? ShortfallOf(entry, need) : std::nullopt;
      entry.due = lack && std::max(in_tenant, pass({need.pool, ""})) != Pass::kNo;
      if (lack) lacks.push_back(std::move(*lack));
      continue;
    }
    const Pass in_both = std::max(in_tenant, pass({need.pool, ""}));
    if (in_both == Pass::kNo) need.obstacle = Obstacle::kOrder;
    entry.due &= in_both != Pass::kNo;
    verdict = std::max(verdict, in_both);
  }
  if (verdict != Pass::kNo) return verdict;
  for (Shortfall& lack : lacks) {
    if (entry.due && std::ranges::count(shortfalls_, lack.pool, &Shortfall::pool) == 0)
      shortfalls_.push_back(std::move(lack));
  }
  const auto behind_sole = [this](const Need& need) {
    return need.WaitsForSole(pools_[Number(need.pool)]);
  };
  if (IsShutOut(entry) || std::ranges::any_of(entry.needs, behind_sole)) return verdict;
  for (const Need& need : entry.needs) {
    firsts_.try_emplace({need.pool, tenants_affair ? need.tenant : ""}, First{&entry});
  }
  return verdict;
}

Queue::Pass Queue::MayPass(const Entry& entry, const Need& need, const Lane& lane,
                           First& first) const {
  if (!first.room) first.room = RoomAround(*first.entry, lane);
  const First::Room& room = *first.room;
  const Bytes size = need.kept + (lane.second.empty() ? need.of_pool : need.of_tenant);
  const bool spared = size <= room.spare;
  if (size <= room.free || (spared && room.waits_for_earlier)) return Pass::kYes;

  Pass verdict = Pass::kYes;
  for (const RoomRequest* request : entry.members) {
    if (request->lease.pool != need.pool || request->lease.size + request->kept == 0) continue;
    if (request->kept > 0) return Pass::kNo;  // What it holds, it is not using.
    // A group cannot give up its place between two buffers.
    if (request->grows && (spared || request->lease.place < first.entry->place)) continue;
    const HolderIndex::Standing least =
        spared ? HolderIndex::Standing::kLater : HolderIndex::Standing::kEarlier;
    if (!room.waits_for_holders || StandingOf(*request, *first.entry) < least) return Pass::kNo;
    verdict = Pass::kBySkipping;
  }
  return verdict;
}

Queue::First::Room Queue::RoomAround(const Entry& first, const Lane& lane) const {
  First::Room room;
  const bool of_pool = lane.second.empty();
  for (const Need& need : first.needs) {
    const Pool& pool = pools_[Number(need.pool)];
    const Bytes quota = policy_.QuotaOf(pool.spec().name, need.tenant).value_or(pool.spec().limit);
    const Bytes beside = of_pool ? Left(pool.LimitFor(need.pids), need.of_pool + need.kept)
                                 : Left(quota, need.of_tenant + need.kept);
    const Bytes held = of_pool ? pool.held() - Lendable(pool, "")
                               : pool.totals().Of(need.tenant) - Lendable(pool, need.tenant);
    const UsageTotals::Later later = pool.totals().After(first.place, of_pool ? "" : need.tenant);
    const bool behind = need.obstacle == Obstacle::kOrder;  // In another lane.
    room.waits_for_earlier |= behind || Left(held, later.all) > beside;
    room.waits_for_holders |= behind || Left(held, later.skipped) > beside;
    if (need.pool != lane.first || (!of_pool && need.tenant != lane.second)) continue;
    room.free = Left(beside, held);
    room.spare = Left(beside, later.all);
  }
  return room;
}

HolderIndex::Standing Queue::StandingOf(const RoomRequest& request, const Entry& first) const {
  std::vector<Holder> holders = readers_(request.lease);
  if (request.lease.holder) holders.push_back(*request.lease.holder);
  HolderIndex::Standing best = HolderIndex::Standing::kNone;
  for (const Holder& holder : holders) {
    for (const RoomRequest* waiter : first.members) {
      best = std::max(best, holders_.StandingOf(holder, waiter->lease, first.place));
    }
  }
  return best;
}

// A lazy holder that goes silent changes nothing but what can be lent.
std::pair<std::uint64_t, Bytes> Queue::Changes() const {
  std::pair<std::uint64_t, Bytes> changes{holders_.changes(), 0};
  for (const Pool& pool : pools_) {
    changes.first += pool.changes();
    changes.second += Lendable(pool, "");
  }
  return changes;
}

}  // namespace commpool::daemon
