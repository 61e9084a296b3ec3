#include "client/src/plan/packer/sweep.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

#include "client/src/plan/packer/bits.h"

namespace commpool::client::packer {
namespace {

using Index = std::uint32_t;
using Score = std::int64_t;

constexpr Index kNone = UINT32_MAX;

// A chain is chosen among this many spans at a time, so that no choice takes long.
constexpr std::size_t kWindow = 256;

// Blame soon goes in circles, so the search starts afresh this often.
constexpr std::uint64_t kSweepsPerRun = 32;

// A block's worth is its sections' weights times its own, which all start at kOne.
constexpr Score kOne = 1024;
constexpr Score kSection = kOne * kOne;
constexpr Score kMostSectionBlame = 6 * kOne;
constexpr Score kMostBlockBlame = kOne / 10;

// For a block whose top is level with its neighbour's: they will open one long gap together.
constexpr Score kLevelBonus = 2 * kSection;

// A span, with what the inner loop needs to know of its block.
struct Slot {
  Index begin, end, from, to, block;
  bool only;  // The block has no other span.
  Bytes size;
};

// The latest block to end or begin at a boundary.
struct Wall {
  Bytes top = 0;
  Index handover = kNone;
};

// Spans in a row.
struct Chain {
  Score score = 0;
  Index first = kNone;  // Among the candidates.
};

class SweepSearch : public Search {
 public:
  explicit SweepSearch(const Subproblem& subproblem)
      : subproblem_(subproblem),
        slots_of_(subproblem.blocks.size()),
        first_slot_(subproblem.sections + 2),
        worth_(subproblem.blocks.size()),
        from_handover_(subproblem.handovers) {
    for (Index i = 0; i < subproblem.blocks.size(); ++i) {
      const auto& [size, spans] = subproblem.blocks[i];
      for (const auto& [begin, end, from, to] : spans) {
        slots_.push_back({begin, end, from, to, i, spans.size() == 1, size});
        ++first_slot_[begin + 1];
      }
    }
    // Of blocks that score the same, the first here is chosen: the longest, then the largest.
    std::ranges::sort(slots_, [](const Slot& a, const Slot& b) {
      return std::tie(a.begin, b.end, b.size, a.block) < std::tie(b.begin, a.end, a.size, b.block);
    });
    std::partial_sum(first_slot_.begin(), first_slot_.end(), first_slot_.begin());
    std::vector<Index> ends;
    for (const Slot& slot : slots_) {
      slots_of_[slot.block].push_back(static_cast<Index>(ends.size()));
      ends.push_back(slot.end);
    }
    waiting_ = Waiting(std::move(ends));
  }

  Packing Attempt(Bytes goal, Work& work) override {
    if (attempts_ % kSweepsPerRun == 0) {
      BeginRun();
    } else {
      Blame(goal + (packing_.extent - goal) / 8 * 5);
    }
    ++attempts_;
    Appraise();
    Sweep();
    work += std::exchange(work_, 0);
    return packing_;
  }

 private:
  // No one temper suits every step, so each run draws its own.
  void BeginRun() {
    section_blame_.assign(subproblem_.sections, 0);
    block_blame_.assign(subproblem_.blocks.size(), 0);
    patient_ = attempts_ > 0 && random_.Below(100) < 80;
    const Score balanced = kSection * 5 / 2 << random_.Below(5);
    const Score unbalanced = kSection / 2 << random_.Below(3);
    loose_end_cost_.clear();
    for (const std::int64_t surplus : subproblem_.Surpluses()) {
      loose_end_cost_.push_back(surplus == 0 ? balanced : unbalanced);
    }
    loose_end_cost_[0] = loose_end_cost_[subproblem_.sections] = 0;
  }

  // Blocks that ended above `limit` will be chosen sooner, and their sections covered first.
  void Blame(Bytes limit) {
    std::vector<int> too_high(subproblem_.sections + 1);
    for (Index i = 0; i < subproblem_.blocks.size(); ++i) {
      if (packing_.offsets[i] + subproblem_.blocks[i].size <= limit) continue;
      block_blame_[i] += random_.Below(kMostBlockBlame);
      for (const Span& span : subproblem_.blocks[i].spans) {
        ++too_high[span.begin];
        --too_high[span.end];
      }
    }
    std::partial_sum(too_high.begin(), too_high.end(), too_high.begin());
    for (Index t = 0; t < subproblem_.sections; ++t) {
      section_blame_[t] -= section_blame_[t] / 32;
      if (too_high[t] > 0) section_blame_[t] += random_.Below(kMostSectionBlame);
    }
  }

  void Appraise() {
    std::vector<Score> before(subproblem_.sections + 1);
    for (Index t = 0; t < subproblem_.sections; ++t) {
      before[t + 1] = before[t] + kOne + section_blame_[t];
    }
    for (Index i = 0; i < subproblem_.blocks.size(); ++i) {
      Score covered = 0;
      Index length = 0;
      for (const Span& span : subproblem_.blocks[i].spans) {
        covered += before[span.end] - before[span.begin];
        length += span.end - span.begin;
      }
      // One long block beats two that cover as much: it will be harder to place later.
      worth_[i] = covered * (kOne + Log(length) / 5 + block_blame_[i]);
    }
  }

  void Sweep() {
    packing_.offsets.resize(subproblem_.blocks.size());
    packing_.extent = level_ = 0;
    busy_ = Bits(subproblem_.sections);
    ending_.assign(subproblem_.sections + 1, {});
    beginning_.assign(subproblem_.sections + 1, {});
    waiting_.Reset();
    unplaced_ = subproblem_.blocks.size();
    while (unplaced_ > 0) {
      if (tops_.empty()) {
        opened_.emplace_back(0, subproblem_.sections);
      } else {
        RaiseLevel();
      }
      FillOpened();
    }
    tops_ = {};
  }

  void RaiseLevel() {
    for (level_ = tops_.top().first; !tops_.empty() && tops_.top().first == level_; tops_.pop()) {
      for (const Index slot : slots_of_[tops_.top().second]) {
        busy_.Clear(slots_[slot].begin, slots_[slot].end);
        opened_.emplace_back(slots_[slot].begin, slots_[slot].end);
      }
    }
  }

  // Fills each gap that meets one of the opened stretches.
  void FillOpened() {
    while (!opened_.empty()) {
      std::ranges::sort(opened_);
      opened_.swap(filling_);
      Index done = 0;
      for (const auto& [begin, end] : filling_) {
        while (done < end) {
          const Index inside = busy_.NextClear(std::max(begin, done), end);
          if (inside == end) break;
          done = busy_.NextSet(inside);
          Fill(busy_.ClearSince(inside), done);
        }
      }
      filling_.clear();
    }
  }

  bool IsFree(Index block) {
    return std::ranges::all_of(slots_of_[block], [&](Index slot) {
      work_ += 2;
      return !busy_.Any(slots_[slot].begin, slots_[slot].end);
    });
  }

  void Fill(Index begin, Index end) {
    candidates_.clear();
    std::size_t seen = 0;
    work_ += 10 + waiting_.Visit(first_slot_[begin], first_slot_[end], end, [&](Index slot) {
      if (slots_[slot].only || IsFree(slots_[slot].block)) candidates_.push_back(slot);
      return ++seen < kWindow;
    });
    if (candidates_.empty()) return;
    work_ += 8 * candidates_.size();

    Index link = BestChain(begin, end);
    if (link == kNone) return;
    bool again = seen == kWindow || !patient_;
    for (; link != kNone; link = next_[link]) {
      // Another span of a block that was just placed may be in the way.
      const Slot& slot = slots_[candidates_[link]];
      if (IsFree(slot.block)) {
        Place(slot.block);
      } else {
        again = true;
      }
    }
    if (again) opened_.emplace_back(begin, end);
  }

  // What a block gains by touching a neighbour whose top is at `wall.top`.
  Score Fit(const Wall& wall, Index handover, Bytes size) const {
    return (wall.handover == handover ? 2 * loose_end_cost_[handover] : 0) +
           (wall.top == level_ + size ? kLevelBonus : 0);
  }

  // Chooses the candidates that do not overlap and score most. Returns the first, and links the
  // others in next_. Each end of a block costs something unless it meets one of its own handover.
  Index BestChain(Index begin, Index end) {
    const auto count = static_cast<Index>(candidates_.size());
    next_.resize(count);
    onward_.resize(count + 1);
    onward_[count] = {};
    Chain least_bad{.score = INT64_MIN};
    for (Index i = count; i-- > 0;) {
      const Slot& slot = slots_[candidates_[i]];
      const Chain rest =
          slot.end == end ? Chain{Fit(beginning_[end], slot.to, slot.size)} : After(i);
      next_[i] = rest.first;
      Chain chain{rest.score + worth_[slot.block], i};
      chain.score -= loose_end_cost_[slot.from] + loose_end_cost_[slot.to];
      if (slot.begin == begin) chain.score += Fit(ending_[begin], slot.from, slot.size);

      Chain& heir = from_handover_[slot.from];
      if (heir.first == kNone || chain.score >= heir.score) heir = chain;
      onward_[i] = chain.score >= onward_[i + 1].score ? chain : onward_[i + 1];
      if (chain.score >= least_bad.score) least_bad = chain;
    }
    for (const Index slot : candidates_) from_handover_[slots_[slot].from] = {};
    const bool may_wait = patient_ && !tops_.empty();
    return may_wait ? onward_[0].first : least_bad.first;
  }

  // The best way to go on from the end of a candidate.
  Chain After(Index candidate) const {
    const Slot& slot = slots_[candidates_[candidate]];
    const auto later =
        std::lower_bound(candidates_.begin() + candidate, candidates_.end(), first_slot_[slot.end]);
    const Chain any = onward_[later - candidates_.begin()];
    Chain heir = from_handover_[slot.to];
    if (heir.first == kNone) return any;
    heir.score += Fit({level_ + slots_[candidates_[heir.first]].size, slot.to}, slot.to, slot.size);
    return heir.score >= any.score ? heir : any;
  }

  void Place(Index block) {
    const Bytes top = level_ + subproblem_.blocks[block].size;
    packing_.offsets[block] = level_;
    packing_.extent = std::max(packing_.extent, top);
    tops_.emplace(top, block);
    --unplaced_;
    for (const Index i : slots_of_[block]) {
      const Slot& slot = slots_[i];
      waiting_.Remove(i);
      busy_.Set(slot.begin, slot.end);
      beginning_[slot.begin] = {top, slot.from};
      ending_[slot.end] = {top, slot.to};
      work_ += 30 + (slot.end - slot.begin) / 64;
    }
  }

  const Subproblem& subproblem_;
  std::vector<Slot> slots_;  // By begin.
  std::vector<std::vector<Index>> slots_of_;
  std::vector<Index> first_slot_;  // For each section, the first that begins there or later.

  std::uint64_t attempts_ = 0;
  Random random_;

  // One run.
  bool patient_ = false;  // Leaves a gap empty where no chain is worth its dynamic ends.
  std::vector<Score> loose_end_cost_;  // For each handover.
  std::vector<Score> section_blame_, block_blame_;

  // One attempt.
  std::vector<Score> worth_;
  Packing packing_;
  Work work_ = 0;
  Bytes level_ = 0;
  std::size_t unplaced_ = 0;
  Waiting waiting_;
  Bits busy_;  // The sections in which a block rises above the level.
  std::vector<Wall> ending_, beginning_;
  using Top = std::pair<Bytes, Index>;
  std::priority_queue<Top, std::vector<Top>, std::greater<>> tops_;
  std::vector<std::pair<Index, Index>> opened_, filling_;

  // One gap.
  std::vector<Index> candidates_, next_;
  std::vector<Chain> onward_;         // The best that starts at each candidate or later.
  std::vector<Chain> from_handover_;  // The best that starts at each handover.
};

}  // namespace

std::unique_ptr<Search> MakeSweepSearch(const Subproblem& subproblem) {
  return std::make_unique<SweepSearch>(subproblem);
}

}  // namespace commpool::client::packer
