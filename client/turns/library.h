// libcommpool, which is loaded only into the processes of a command that use a GPU.
#pragma once

#include <commpool/commpool.h>

#include <functional>
#include <string>

#include "common/dynamic_library.h"

namespace commpool::turns {

struct Library {
  void* library;

  COMMPOOL_BIND(commpool_last_error);
  COMMPOOL_BIND(commpool_last_error_cause_size);
  COMMPOOL_BIND(commpool_set_interrupt_handler);
  COMMPOOL_BIND(commpool_set_full_device_handler);
  COMMPOOL_BIND(commpool_connect);
  COMMPOOL_BIND(commpool_session_claim);
  COMMPOOL_BIND(commpool_claim_resize);
  COMMPOOL_BIND(commpool_claim_release);
  COMMPOOL_BIND(commpool_group_open);
  COMMPOOL_BIND(commpool_buffer_data);
  COMMPOOL_BIND(commpool_buffer_release);
  COMMPOOL_BIND(commpool_region_open);
  COMMPOOL_BIND(commpool_region_allocate);
  COMMPOOL_BIND(commpool_region_skip);
  COMMPOOL_BIND(commpool_region_get_stats);
  COMMPOOL_BIND(commpool_turn_open);
  COMMPOOL_BIND(commpool_turn_take);
  COMMPOOL_BIND(commpool_turn_release_alone);
  COMMPOOL_BIND(commpool_turn_wanted);
  COMMPOOL_BIND(commpool_turn_destroy);
};

const Library& Lib();

// Of this thread's last error. Its advice is for the caller of a region, not for this job's user.
inline std::string LastCause() {
  return {Lib().commpool_last_error(), Lib().commpool_last_error_cause_size()};
}

// The script may use commpool too, and set handlers that need Python's lock or torch's. While this
// lives they are not called on this thread, whose waits end once `stop` returns true.
class OwnCalls {
 public:
  explicit OwnCalls(std::function<bool()> stop = [] { return false; });
  OwnCalls(const OwnCalls&) = delete;
  ~OwnCalls();

  bool ShouldStop() const { return stop_() || (outer_ != nullptr && outer_->ShouldStop()); }

 private:
  const std::function<bool()> stop_;
  const OwnCalls* const outer_;
};

}  // namespace commpool::turns
