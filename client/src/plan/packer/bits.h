// Sets that the sweep scans a word at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

namespace commpool::client::packer {

// A row of bits, clear at first. Ranges are half-open and not empty.
class Bits {
 public:
  // A set bit past the end stops every scan.
  explicit Bits(std::uint32_t size = 0) : words_(size / 64 + 1) { Set(size, size + 1); }

  void Set(std::uint32_t begin, std::uint32_t end) {
    for (std::uint32_t w = begin / 64; w * 64 < end; ++w) words_[w] |= Mask(w, begin, end);
  }

  void Clear(std::uint32_t begin, std::uint32_t end) {
    for (std::uint32_t w = begin / 64; w * 64 < end; ++w) words_[w] &= ~Mask(w, begin, end);
  }

  bool Any(std::uint32_t begin, std::uint32_t end) const {
    for (std::uint32_t w = begin / 64; w * 64 < end; ++w) {
      if ((words_[w] & Mask(w, begin, end)) != 0) return true;
    }
    return false;
  }

  // The first clear bit of the range, or `end`.
  std::uint32_t NextClear(std::uint32_t begin, std::uint32_t end) const {
    for (std::uint32_t w = begin / 64; w * 64 < end; ++w) {
      const std::uint64_t clear = ~words_[w] & Mask(w, begin, end);
      if (clear != 0) return w * 64 + std::countr_zero(clear);
    }
    return end;
  }

  // Where the run of clear bits that holds `at` ends.
  std::uint32_t NextSet(std::uint32_t at) const {
    std::uint32_t w = at / 64;
    std::uint64_t set = words_[w] & kAll << at % 64;
    while (set == 0) set = words_[++w];
    return w * 64 + std::countr_zero(set);
  }

  // Where the run of clear bits that holds `at` begins.
  std::uint32_t ClearSince(std::uint32_t at) const {
    std::uint32_t w = at / 64;
    std::uint64_t set = words_[w] & ~(kAll << at % 64);
    while (set == 0 && w > 0) set = words_[--w];
    return w * 64 + 64 - std::countl_zero(set);
  }

  // The bits of word `w` that lie in the range, which must meet that word.
  static std::uint64_t Mask(std::uint32_t w, std::uint32_t begin, std::uint32_t end) {
    const std::uint64_t from = begin > w * 64 ? kAll << begin % 64 : kAll;
    return end < w * 64 + 64 ? from & ~(kAll << end % 64) : from;
  }

 private:
  static constexpr std::uint64_t kAll = UINT64_MAX;

  std::vector<std::uint64_t> words_;
};

// The spans that have not been placed, by index. Finds those that end in time without looking at
// every one: each 64 keep a bound on their earliest end.
class Waiting {
 public:
  explicit Waiting(std::vector<std::uint32_t> ends = {}) : ends_(std::move(ends)) {}

  void Reset() { groups_.assign((ends_.size() + 63) / 64, {UINT64_MAX, 0}); }

  void Remove(std::uint32_t span) {
    groups_[span / 64].members &= ~(std::uint64_t{1} << span % 64);
  }

  // Calls `visit`, until it returns false, on each span from `first` to before `last` that ends at
  // or before `limit`. Returns how many spans and groups it looked at.
  template <typename Visitor>
  std::uint64_t Visit(std::uint32_t first, std::uint32_t last, std::uint32_t limit, Visitor visit) {
    std::uint64_t looks = 0;
    for (std::uint32_t g = first / 64; g * 64 < last; ++g, ++looks) {
      Group& group = groups_[g];
      if (group.earliest_end > limit) continue;
      const std::uint64_t mask = Bits::Mask(g, first, last);
      std::uint32_t earliest = UINT32_MAX;
      for (std::uint64_t left = group.members & mask; left != 0; left &= left - 1, ++looks) {
        const std::uint32_t span = g * 64 + std::countr_zero(left);
        earliest = std::min(earliest, ends_[span]);
        if (ends_[span] <= limit && !visit(span)) return looks;
      }
      if (mask == UINT64_MAX) group.earliest_end = earliest;
    }
    return looks;
  }

 private:
  struct Group {
    std::uint64_t members;
    std::uint32_t earliest_end;  // No member ends before this.
  };

  std::vector<std::uint32_t> ends_;
  std::vector<Group> groups_;
};

}  // namespace commpool::client::packer
