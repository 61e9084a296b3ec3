// Builds a heartbeat from what a session's groups and regions report.
#pragma once

#include <deque>

#include "client/src/session/messages.h"

namespace commpool::client {

// It keeps as many of each as the daemon reads.
class HeartbeatMessage {
 public:
  void Add(const GroupUse& use) {
    if (++group_count_ > kMaxGroups) return;
    groups_.Add(COMMPOOL_MESSAGE(GroupUse, group_use, .group_id = use.group_id,
                                 .rank = static_cast<std::uint32_t>(use.rank),
                                 .live_bytes = use.live, .peak_live_bytes = use.peak_live));
  }

  void Add(RegionUse use) {
    if (parts_.size() == kMaxRegions) return;
    Parts& parts = parts_.emplace_back(Parts{std::move(use)});
    parts.label = Borrow(parts.use.label);
    auto message = COMMPOOL_MESSAGE(RegionUse, region_use, .label = &parts.label,
                                    .pool = Borrow(parts.use.pool), .size_bytes = parts.use.size,
                                    .suspended = parts.use.suspended ? 1 : 0,
                                    .switch_is_new = parts.use.switch_is_new ? 1 : 0);
    if (const std::optional<Switch>& last = parts.use.last_switch) {
      parts.last.resumed = last->resumed ? 1 : 0;
      parts.last.wait_us = Milliseconds(1000 * last->wait);
      parts.last.copy_us = Milliseconds(1000 * last->copy);
      parts.last.copied_bytes = last->copied;
      message.last_switch = &parts.last;
    }
    regions_.Add(message);
  }

  void Add(KeepsSlabs /*unused*/) { message_.keeps_slabs = 1; }

  // Valid while this lives, and until the next Add().
  Commpool__V1__Heartbeat& Finish() {
    groups_.LendTo(message_.groups, message_.n_groups);
    regions_.LendTo(message_.regions, message_.n_regions);
    return message_;
  }

 private:
  static constexpr std::size_t kMaxGroups = 256;
  static constexpr std::size_t kMaxRegions = 64;

  // What a region's message points to.
  struct Parts {
    RegionUse use;
    Commpool__V1__GroupLabel label = COMMPOOL__V1__GROUP_LABEL__INIT;
    Commpool__V1__Switch last = COMMPOOL__V1__SWITCH__INIT;
  };

  std::size_t group_count_ = 0;
  std::deque<Parts> parts_;
  Repeated<Commpool__V1__GroupUse> groups_;
  Repeated<Commpool__V1__RegionUse> regions_;
  Commpool__V1__Heartbeat message_ = COMMPOOL__V1__HEARTBEAT__INIT;
};

}  // namespace commpool::client
