// Writes down a step's acquires and releases.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "client/src/plan/carried.h"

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

  void Release(Serial serial, Bytes size) {
    if (serial < first_) {
      carried_.Add(size, serial, next_);
      released_carried_ = true;
    } else if (serial - first_ < uses_.size()) {
      uses_[serial - first_].released_at = clock_++;
    }
  }

  // How many buffers this step has acquired.
  std::uint64_t sequence() const { return next_ - first_; }

  // The step so far, or nullopt if it is too long.
  //
  // A buffer that is still live will be acquired again only if the workload hands some from step to
  // step. So it is left out unless this step, or one with its size before, released an earlier one.
  std::optional<Step> Recorded() const {
    if (sequence() > kMaxBuffers) return std::nullopt;
    Step step = uses_;
    if (!released_carried_) {
      std::erase_if(step, [this](const Use& use) {
        return use.released_at == Use::kCarried && carried_.SlotsFor(use.size) == 0;
      });
    }
    return step;
  }

  // What the buffers that this step carries over need, if each goes the way of those before it.
  Slots SlotsNeeded() const {
    Slots slots;
    CarriedBuffers with_these = carried_;
    for (std::size_t i = 0; i < uses_.size(); ++i) {
      const Use& use = uses_[i];
      if (use.released_at != Use::kCarried || carried_.SlotsFor(use.size) == 0) continue;
      with_these.Add(use.size, first_ + i, next_);
      slots[use.size] = with_these.SlotsFor(use.size);
    }
    return slots;
  }

  void BeginStep() {
    uses_.clear();
    first_ = next_;
    clock_ = 0;
    released_carried_ = false;
  }

 private:
  Step uses_;
  CarriedBuffers carried_;
  Serial first_ = 0;
  Serial next_ = 0;
  std::uint32_t clock_ = 0;
  bool released_carried_ = false;
};

}  // namespace commpool::client
