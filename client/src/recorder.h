// Writes down a step's acquires and releases.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "common/bytes.h"

namespace commpool::client {

// One buffer of a step. Time counts the step's acquires and releases.
struct Use {
  // The release time of a buffer that lives into a later step.
  static constexpr std::uint32_t kCarried = std::numeric_limits<std::uint32_t>::max();

  Bytes size;
  std::uint32_t acquired_at;
  std::uint32_t released_at;

  bool operator==(const Use&) const = default;
};

// In the order of acquiring.
using Step = std::vector<Use>;

// Pure. Once it has seen the longest step, it allocates nothing.
class Recorder {
 public:
  // A longer step is not recorded, so a job that never marks one holds 1 MiB here at most.
  static constexpr std::size_t kMaxBuffers = 65536;

  // Which acquire, counting from the first ever.
  using Serial = std::uint64_t;

  Serial Acquire(Bytes size) {
    if (uses_.size() < kMaxBuffers) uses_.push_back({size, clock_++, Use::kCarried});
    return next_++;
  }

  void Release(Serial serial) {
    if (serial < first_) {
      released_carried_ = true;
    } else if (serial - first_ < uses_.size()) {
      uses_[serial - first_].released_at = clock_++;
    }
  }

  // How many buffers this step has acquired.
  std::uint64_t sequence() const { return next_ - first_; }

  // The step so far, or nullopt if it is too long.
  //
  // Buffers that are still live will be acquired again only if the workload hands some from each
  // step to the next. If this step released none from an earlier one, they are left out.
  std::optional<Step> Recorded() const {
    if (sequence() > kMaxBuffers) return std::nullopt;
    Step step = uses_;
    if (!released_carried_) {
      std::erase_if(step, [](const Use& use) { return use.released_at == Use::kCarried; });
    }
    return step;
  }

  void BeginStep() {
    uses_.clear();
    first_ = next_;
    clock_ = 0;
    released_carried_ = false;
  }

 private:
  Step uses_;
  Serial first_ = 0;
  Serial next_ = 0;
  std::uint32_t clock_ = 0;
  bool released_carried_ = false;
};

}  // namespace commpool::client
