// Room that is claimed and not used, to make other jobs give up memory.
#pragma once

#include <optional>

#include "client/turns/base.h"
#include "client/turns/library.h"
#include "common/bytes.h"

namespace commpool::turns {

// The GPU on which the driver has just refused this thread a chunk. driver_hooks.cc sets it.
inline constinit thread_local std::optional<int> refused_on;

// A GPU also holds what nobody has leased, such as each process's context. So it can be full while
// its pool has room, and then the daemon asks nobody to leave. This takes up that room.
class Ballast {
 public:
  explicit Ballast(commpool_session* session) : session_(session) { refused_on.reset(); }
  Ballast(const Ballast&) = delete;
  ~Ballast() { Lib().commpool_claim_release(claim_); }

  commpool_status Grow(int device, Seconds timeout) {
    if (std::exchange(device_, device) != device) {
      Lib().commpool_claim_release(std::exchange(claim_, nullptr));
      size_ = 0;
    }
    if (size_ > kLeastStep && Add(size_, {}) == COMMPOOL_OK) return COMMPOOL_OK;
    return Add(kLeastStep, timeout);
  }

  // Grows if a chunk has been refused since the last call. Returns whether it did.
  bool GrowIfRefused(Seconds timeout) {
    const std::optional<int> device = std::exchange(refused_on, std::nullopt);
    if (!device) return false;
    const bool grew = Grow(*device, timeout) == COMMPOOL_OK;
    if (grew) {
      stuck_at_.reset();
    } else if (!stuck_at_) {
      stuck_at_ = Now();
    }
    return grew;
  }

  Bytes size() const { return size_; }
  // For how long it has tried to grow in vain.
  Seconds stuck_for() const { return stuck_at_ ? Now() - *stuck_at_ : Seconds(); }

 private:
  static constexpr Bytes kLeastStep = 2 << 20;

  commpool_status Add(Bytes more, Seconds timeout) {
    const commpool_status status =
        claim_ != nullptr ? Lib().commpool_claim_resize(claim_, size_ + more, timeout.count())
                          : Lib().commpool_session_claim(session_, Cat("cuda:", device_).c_str(),
                                                         more, nullptr, timeout.count(), &claim_);
    if (status == COMMPOOL_OK) size_ += more;
    return status;
  }

  commpool_session* const session_;
  commpool_claim* claim_ = nullptr;
  int device_ = 0;
  Bytes size_ = 0;
  std::optional<Seconds> stuck_at_;
};

}  // namespace commpool::turns
