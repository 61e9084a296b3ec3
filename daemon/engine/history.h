// What has happened lately: who held each pool, waited, was refused, switched or died.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <compare>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/lease.h"
#include "daemon/ledger/session_table.h"

namespace commpool::daemon {

using WallTime = std::chrono::system_clock::time_point;

// Whom an entry is about.
struct Subject {
  PoolId pool{};
  int pid = 0;
  std::string tenant;
  std::string job;
  std::string name;  // Of a group, a region or a buffer.

  auto operator<=>(const Subject&) const = default;
};

struct HistoryEntry {
  // The numbers are those of HistoryKind in allocator.proto.
  enum class Kind { kWait = 1, kRefusal, kSuspend, kResume, kDeath, kHold };

  struct Blocker {
    Subject who;
    Bytes size;
  };

  Duration Length(WallTime now) const { return end.value_or(std::max(now, start)) - start; }

  Kind kind;
  Subject who;
  WallTime start;
  std::optional<WallTime> end;  // Nullopt while it lasts.
  Bytes size = 0;
  std::string detail;
  std::vector<Blocker> behind;
  std::optional<Code> failure;
  std::uint64_t count = 1;  // A refusal that repeats is one entry.
};

// Each kind of entry has a budget of its own, so that many of one cannot push out the others. It
// does no I/O and reads no clock.
class History {
 public:
  using Id = std::uint64_t;

  static constexpr std::size_t kBytesOfEachKind = 8 << 20;
  static constexpr std::chrono::milliseconds kShortestHold{10};

  explicit History(std::size_t bytes_of_each_kind = kBytesOfEachKind)
      : budget_(bytes_of_each_kind) {}

  // In the order in which they were noted.
  const std::map<Id, HistoryEntry>& entries() const { return entries_; }
  // How many have been dropped for lack of room.
  std::uint64_t dropped() const { return dropped_; }

  // The lease now has this size: 0 if it has ended. A hold lasts while a process has any.
  void NoteLease(const Lease& lease, Bytes size, WallTime now);

  // `obstacle` decides who counts as being in the way.
  Id BeginWait(Subject who, Bytes size, WallTime start, Obstacle obstacle, std::string why);
  // These two return the entry, which is valid until the next call. A refusal that only repeats one
  // of the last few returns null.
  const HistoryEntry& EndWait(Id wait, const Failure* failure, WallTime now);
  const HistoryEntry* NoteRefusal(Subject who, Bytes size, const Failure& why, WallTime now);

  void NoteSwitch(Subject who, const RegionUse::Switch& last, Bytes size, WallTime now);
  // Call it for each lease that the process had.
  void NoteDeath(Subject who, Bytes size, WallTime now);

 private:
  struct OpenHold {
    Id entry;
    Bytes size = 0;
  };
  using Holds = std::map<Subject, OpenHold>;

  struct Part {
    Holds::iterator hold;
    Bytes size = 0;
  };

  struct Ended {
    std::deque<Id> ids;
    std::size_t bytes = 0;
  };

  Id Begin(HistoryEntry entry);
  HistoryEntry& End(Id id, WallTime now);
  HistoryEntry* FindRecent(HistoryEntry::Kind kind, const Subject& who);
  Ended& EndedOf(HistoryEntry::Kind kind) { return ended_.at(Number(kind) - 1); }

  const std::size_t budget_;
  std::map<Id, HistoryEntry> entries_;
  Id last_id_ = 0;
  std::array<Ended, Number(HistoryEntry::Kind::kHold)> ended_;
  std::uint64_t dropped_ = 0;
  Holds holds_;
  std::unordered_map<LeaseId, Part> parts_;
};

}  // namespace commpool::daemon
