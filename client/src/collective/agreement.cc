#include "client/src/collective/agreement.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "common/failure.h"
#include "common/random.h"

namespace commpool::client {

// What crosses between ranks, byte for byte. It does not name its rank, so that a store can
// compress the votes of many ranks into almost nothing.
struct Agreement::Vote {
  explicit Vote(const Proposal& proposal = {})
      : operation(proposal.operation),
        size(proposal.size),
        sequence(proposal.sequence),
        layout(proposal.layout) {}

  auto Key() const { return std::tuple(operation, size, sequence, layout); }

  std::string Activity() const {
    const std::string bytes = Cat(size, " bytes");
    switch (operation) {
      case Operation::kOpen:
        return "opening the group";
      case Operation::kAcquire:
        return Cat("acquiring ", bytes, " as buffer ", sequence + 1, " of the step");
      case Operation::kReserve:
        return Cat("reserving ", bytes);
      case Operation::kStep:
        return Cat("ending a step of ", sequence, sequence == 1 ? " buffer" : " buffers");
      case Operation::kTrim:
        return "trimming";
      case Operation::kPlan:
        return Cat("planning a slab of ", bytes);
      case Operation::kLease:
        return Cat("leasing a slab of ", bytes);
      case Operation::kRegister:
        return Cat("registering a slab of ", bytes);
      case Operation::kQuiesce:
        return Cat("closing or freeing ", bytes, " of registered slabs");
      case Operation::kDeregister:
        return Cat("deregistering ", bytes);
      case Operation::kAdmit:
        return "asking for room for the whole group";
      case Operation::kSuspend:
        return "suspending";
      case Operation::kResume:
        return "resuming";
      case Operation::kClaim:
        return "claiming room";
      case Operation::kTakeTurn:
        return "taking its turn";
      case Operation::kReleaseTurn:
        return "releasing its turn";
    }
    return "in a call that this release does not know";
  }

  Operation operation;
  std::uint32_t failure = 0;  // A Code.
  Bytes size;
  std::uint64_t sequence;
  std::uint64_t layout;
  std::uint64_t note = 0;  // The group's id from rank 0, or a flag.
  std::uint64_t daemon_id = 0;
};

namespace {

// "rank 3", "ranks 1, 2", "ranks 1, 2, ... and 40 more".
std::string NameRanks(const std::vector<int>& ranks) {
  constexpr std::size_t kMost = 8;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), kMost); ++i) {
    text += Cat(i == 0 ? "" : ", ", ranks[i]);
  }
  return ranks.size() > kMost ? Cat(text, " and ", ranks.size() - kMost, " more") : text;
}

}  // namespace

Agreement::Agreement(std::string group, int rank, int size, Exchange exchange, bool binding,
                     Seconds limit)
    : group_(std::move(group)),
      rank_(rank),
      size_(size),
      exchange_(std::move(exchange)),
      binding_(binding && size > 1),
      limit_(limit) {
  if (binding_ && !exchange_) {
    throw Failure(Code::kInvalidArgument, "group ", group_, " has ", size_,
                  " ranks that must agree, since it registers or checks: give it an exchange");
  }
}

std::uint64_t Agreement::Open(std::uint64_t settings, std::uint64_t daemon_id,
                              const std::function<void()>& work) {
  settings_ = settings;
  id_ = Greet(rank_ == 0 || !connected() ? RandomId() : 0, daemon_id, work).front().note;
  return id_;
}

std::vector<Agreement::Vote> Agreement::Greet(std::uint64_t note, std::uint64_t daemon_id,
                                              const std::function<void()>& work) {
  Vote mine({.operation = Operation::kOpen, .layout = settings_});
  mine.daemon_id = daemon_id;
  mine.note = note;
  std::vector<Vote> votes = Meet(mine, connected(), work);
  daemons_.resize(votes.size());
  std::ranges::transform(votes, daemons_.begin(), &Vote::daemon_id);
  local_ranks_ = static_cast<int>(std::ranges::count(daemons_, daemon_id));
  return votes;
}

bool Agreement::Reopen(Exchange exchange, std::uint64_t daemon_id) {
  if (connected() != (exchange && size_ > 1)) {
    throw Failure(Code::kInvalidArgument, "group ", group_, " was opened ",
                  connected() ? "with" : "without", " an exchange, and must stay so");
  }
  exchange_ = std::move(exchange);
  round_ = 0;
  const std::vector<Vote> votes = Greet(rank_lost_ ? 1 : 0, daemon_id, {});
  return std::ranges::any_of(votes, [](const Vote& vote) { return vote.note == 1; });
}

void Agreement::RunCollective(const Proposal& proposal, const std::function<void()>& work) {
  Vote mine(proposal);
  Meet(mine, binding_, work);
}

bool Agreement::Any(const Proposal& proposal, const std::function<bool()>& work) {
  Vote mine(proposal);
  const auto votes = Meet(mine, binding_, [&] { mine.note = work() ? 1 : 0; });
  return std::ranges::any_of(votes, [](const Vote& vote) { return vote.note != 0; });
}

void Agreement::Gather(const Proposal& proposal, const std::function<void()>& work, Seconds wait) {
  Vote mine(proposal);
  Meet(mine, connected(), work, wait);
}

std::vector<int> Agreement::GatherFlags(const Proposal& proposal,
                                        const std::function<bool()>& work) {
  Vote mine(proposal);
  const auto votes = Meet(mine, connected(), [&] { mine.note = work() ? 1 : 0; });
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(votes); ++rank) {
    if (votes[rank].note != 0) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<Agreement::Vote> Agreement::Meet(Vote& mine, bool exchange,
                                             const std::function<void()>& work, Seconds wait) {
  static_assert(sizeof(Vote) == 48 && std::has_unique_object_representations_v<Vote>);
  std::exception_ptr own_failure;
  try {
    if (work) work();
  } catch (const Failure& failure) {
    if (!exchange) throw;
    mine.failure = static_cast<std::uint32_t>(failure.code());
    own_failure =
        std::make_exception_ptr(failure.Within("rank ", rank_, " of group ", group_, ": "));
  }
  if (!exchange) return {mine};

  std::vector<Vote> votes(size_);
  std::vector<std::uint8_t> came(size_);
  rank_lost_ = true;
  ++exchanges_;
  try {
    exchange_(round_++, std::as_bytes(std::span(&mine, 1)),
              std::as_writable_bytes(std::span(votes)), came, limit_ + wait);
  } catch (const Failure& failure) {
    throw failure.Within("rank ", rank_, " of group ", group_, " was ", mine.Activity(), ": ");
  }
  CheckAllCame(mine, came);
  rank_lost_ = false;
  CheckAllAlike(votes);
  if (own_failure) std::rethrow_exception(own_failure);
  for (int rank = 0; rank < size_; ++rank) {
    if (votes[rank].failure == 0) continue;
    const Code code = ToCode(votes[rank].failure);
    throw Failure(code, "rank ", rank, " of group ", group_,
                  code == Code::kOutOfMemory ? " ran out of memory"
                  : code == Code::kTimeout   ? " timed out"
                                             : " failed",
                  " while ", mine.Activity(), ". Its own error has the details.");
  }
  return votes;
}

void Agreement::CheckAllCame(const Vote& mine, const std::vector<std::uint8_t>& came) const {
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    if (came[rank] == 0) missing.push_back(rank);
  }
  if (missing.empty()) return;
  throw Failure(Code::kTimeout, NameRanks(missing), " of group ", group_, " did not come within ",
                limit_.count(), " s, while rank ", rank_, " was ", mine.Activity(),
                ". Every rank must make the same calls in the same order.");
}

void Agreement::CheckAllAlike(const std::vector<Vote>& votes) const {
  std::map<decltype(votes[0].Key()), std::vector<int>> camps;
  for (int rank = 0; rank < size_; ++rank) camps[votes[rank].Key()].push_back(rank);
  if (camps.size() == 1) return;

  // The largest camp is taken to be right; of equal ones, that with the lowest rank.
  std::vector<std::vector<int>> by_size;
  by_size.reserve(camps.size());
  for (auto& [key, ranks] : camps) by_size.push_back(std::move(ranks));
  std::ranges::sort(by_size, [](const auto& a, const auto& b) {
    return a.size() != b.size() ? a.size() > b.size() : a[0] < b[0];
  });
  const Vote& usual = votes[by_size[0][0]];
  const Vote& odd = votes[by_size[1][0]];
  const std::string others = NameRanks(by_size[0]);
  std::string difference =
      Cat(", but ", others, by_size[0].size() == 1 ? " is " : " are ", usual.Activity());
  if (usual.Activity() == odd.Activity()) {
    difference = odd.operation == Operation::kOpen
                     ? Cat(" with another device type, size, registration or check than ", others)
                     : Cat(", after other sizes, another order of acquires and releases, or other "
                           "communicators than ",
                           others);
  }
  throw Failure(Code::kRankMismatch, "the ranks of group ", group_,
                " disagree: ", NameRanks(by_size[1]), by_size[1].size() == 1 ? " is " : " are ",
                odd.Activity(), difference,
                ". Every rank must make the same calls in the same order.");
}

}  // namespace commpool::client
