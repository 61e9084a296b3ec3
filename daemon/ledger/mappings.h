// Who still has the slab of a parked chunk or a version mapped, after its lease has ended too.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// A slab's memory is not free while a process maps it. So one that the daemon wants gone stays
// counted until each of them has said that it has let go, or has ended.
class Mappings {
 public:
  // For this long with no answer from anyone, a process counts as stalled. The library answers
  // within its next heartbeat.
  static constexpr std::chrono::seconds kAnswerLimit{3};

  void Add(SlabId slab, const Lease& lease, Holder holder);
  // Returns whether that was the slab's last mapping.
  bool Remove(SlabId slab, SessionId session, Time now);
  // REQUIRES: Has(slab).
  void MarkUnwanted(SlabId slab, Time now) { unwanted_.emplace(slab, now); }

  bool Has(SlabId slab) const { return slabs_.contains(slab); }
  std::size_t count() const { return slabs_.size(); }
  std::vector<SlabId> Of(SessionId session) const;
  std::vector<SlabId> UnwantedOf(SessionId session) const;

  struct Stalled {
    Bytes bytes = 0;
    int pid = 0;  // Of one of the processes.
  };
  // The unwanted slabs that have not been answered for. Only `tenant`'s, unless that is empty.
  Stalled FindStalled(Time now, const std::string& tenant) const;

 private:
  struct Slab {
    std::string tenant;
    Bytes size;
    std::map<SessionId, int> pids;
  };

  std::map<SlabId, Slab> slabs_;
  std::set<std::pair<SessionId, SlabId>> by_session_;
  std::map<SlabId, Time> unwanted_;  // And since when.
  Time last_answer_;
};

}  // namespace commpool::daemon
