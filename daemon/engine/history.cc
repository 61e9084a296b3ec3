#include "daemon/engine/history.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace commpool::daemon {
namespace {

constexpr std::size_t kMostBlockers = 3;
// The ranks of a node may repeat themselves in turn.
constexpr std::size_t kMostRecent = 16;

std::size_t TextBytes(const Subject& who) {
  return who.tenant.size() + who.job.size() + who.name.size();
}

std::size_t BytesOf(const HistoryEntry& entry) {
  constexpr std::size_t kOverhead = 128;  // The map's node, and the allocator's headers.
  std::size_t bytes = kOverhead + sizeof entry + TextBytes(entry.who) + entry.detail.size();
  for (const HistoryEntry::Blocker& blocker : entry.behind) {
    bytes += sizeof blocker + TextBytes(blocker.who);
  }
  return bytes;
}

// A named lease outlives its writer, so it is a holder by itself.
Subject HolderOf(const Lease& lease) {
  const int pid = lease.holder && !lease.named() ? lease.holder->pid : 0;
  return {lease.pool, pid, lease.tenant, lease.group.job, lease.name};
}

}  // namespace

void History::NoteLease(const Lease& lease, Bytes size, WallTime now) {
  auto part = parts_.find(lease.id);
  if (part == parts_.end()) {
    if (size == 0) return;
    const auto [hold, is_new] = holds_.try_emplace(HolderOf(lease));
    if (is_new) hold->second.entry = Begin({HistoryEntry::Kind::kHold, hold->first, now});
    part = parts_.emplace(lease.id, Part{hold}).first;
  }
  const Holds::iterator hold = part->second.hold;
  auto& [id, held] = hold->second;
  held = held - std::exchange(part->second.size, size) + size;
  HistoryEntry& entry = entries_.at(id);
  entry.size = std::max(entry.size, held);
  if (size == 0) parts_.erase(part);
  if (held != 0) return;
  if (now - entry.start < kShortestHold) {
    entries_.erase(id);
  } else {
    End(id, now);
  }
  holds_.erase(hold);
}

History::Id History::BeginWait(Subject who, Bytes size, WallTime start, Obstacle obstacle,
                               std::string why) {
  std::vector<Holds::const_pointer> others;
  if (obstacle != Obstacle::kName && obstacle != Obstacle::kPeers) {
    for (const auto& hold : holds_) {
      const Subject& holder = hold.first;
      if (holder.pool != who.pool || (holder.pid == who.pid && who.pid != 0)) continue;
      if (obstacle != Obstacle::kQuota || holder.tenant == who.tenant) others.push_back(&hold);
    }
  }
  std::ranges::stable_sort(others, std::greater(), [](auto hold) { return hold->second.size; });
  others.resize(std::min(others.size(), kMostBlockers));
  HistoryEntry wait{HistoryEntry::Kind::kWait, std::move(who), start, {}, size, std::move(why)};
  for (const auto* hold : others) wait.behind.push_back({hold->first, hold->second.size});
  return Begin(std::move(wait));
}

const HistoryEntry& History::EndWait(Id wait, const Failure* failure, WallTime now) {
  if (failure != nullptr) {
    HistoryEntry& entry = entries_.at(wait);
    entry.failure = failure->code();
    entry.detail = failure->what();
  }
  return End(wait, now);
}

const HistoryEntry* History::NoteRefusal(Subject who, Bytes size, const Failure& why,
                                         WallTime now) {
  HistoryEntry* last = FindRecent(HistoryEntry::Kind::kRefusal, who);
  if (last != nullptr && last->size == size && last->detail == why.what()) {
    ++last->count;
    last->end = std::max(now, last->start);
    return nullptr;
  }
  return &End(Begin({.kind = HistoryEntry::Kind::kRefusal,
                     .who = std::move(who),
                     .start = now,
                     .size = size,
                     .detail = why.what(),
                     .failure = why.code()}),
              now);
}

void History::NoteSwitch(Subject who, const RegionUse::Switch& last, Bytes size, WallTime now) {
  End(Begin({.kind = last.resumed ? HistoryEntry::Kind::kResume : HistoryEntry::Kind::kSuspend,
             .who = std::move(who),
             .start = now - last.copy,
             .size = size,
             .detail = Cat("copied ", FormatBytes(last.copied), " after a wait of ",
                           FormatDuration(last.wait))}),
      now);
}

void History::NoteDeath(Subject who, Bytes size, WallTime now) {
  HistoryEntry* last = FindRecent(HistoryEntry::Kind::kDeath, who);
  // A process can have several sessions, which end one after another.
  if (last != nullptr && now - last->start < std::chrono::seconds(1)) {
    last->size += size;
    return;
  }
  End(Begin({HistoryEntry::Kind::kDeath, std::move(who), now, {}, size}), now);
}

History::Id History::Begin(HistoryEntry entry) {
  entries_.emplace_hint(entries_.end(), ++last_id_, std::move(entry));
  return last_id_;
}

HistoryEntry& History::End(Id id, WallTime now) {
  HistoryEntry& entry = entries_.at(id);
  entry.end = std::max(now, entry.start);  // The clock can be set back.
  Ended& ended = EndedOf(entry.kind);
  for (ended.bytes += BytesOf(entry); ended.bytes > budget_ && !ended.ids.empty(); ++dropped_) {
    ended.bytes -= BytesOf(entries_.extract(ended.ids.front()).mapped());
    ended.ids.pop_front();
  }
  ended.ids.push_back(id);
  return entry;
}

HistoryEntry* History::FindRecent(HistoryEntry::Kind kind, const Subject& who) {
  const std::deque<Id>& ids = EndedOf(kind).ids;
  for (std::size_t back = 1; back <= std::min(ids.size(), kMostRecent); ++back) {
    HistoryEntry& entry = entries_.at(ids[ids.size() - back]);
    if (entry.who == who) return &entry;
  }
  return nullptr;
}

}  // namespace commpool::daemon
