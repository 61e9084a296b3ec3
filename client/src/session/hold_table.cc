#include "client/src/session/hold_table.h"

#include <algorithm>

#include "client/src/session/calls.h"
#include "client/src/session/messages.h"
#include "common/check.h"

namespace commpool::client {
namespace {

struct Counted {
  std::uint32_t count;
  bool wants_fd;
};

std::map<LeaseId, Counted> ListHolds(Channel& channel) {
  std::map<LeaseId, Counted> all;
  Commpool__V1__ListHolds list = COMMPOOL__V1__LIST_HOLDS__INIT;
  for (;;) {
    const Reply reply = channel.Call(list.base, {});
    const auto& page = COMMPOOL_RESULT(HOLDS, holds, reply);
    if (page.n_holds == 0) return all;
    for (const Commpool__V1__Hold* hold : std::span(page.holds, page.n_holds)) {
      all[LeaseId{hold->lease_id}] = {hold->count, hold->wants_fd != 0};
      list.after_lease_id = hold->lease_id;
    }
  }
}

}  // namespace

HoldId HoldTable::Add(Entry entry) {
  const MutexLock lock(mutex_);
  return holds_.emplace_hint(holds_.end(), HoldId{++last_hold_}, std::move(entry))->first;
}

std::vector<SlabReturn> HoldTable::Remove(std::span<const HoldId> holds) {
  std::vector<SlabReturn> counted;
  std::vector<std::shared_ptr<const PrivateFd>> fds;  // Closed once the lock is free.
  const MutexLock lock(mutex_);
  for (const HoldId id : holds) {
    COMMPOOL_CHECK(holds_.contains(id), "a hold is given back twice");
    Entry hold = std::move(holds_.extract(id).mapped());
    if (hold.lease != LeaseId{}) counted.push_back({hold.lease, hold.unclean});
    if (hold.fd) fds.push_back(std::move(hold.fd));
    ++removals_;
  }
  return counted;
}

LeaseId HoldTable::Find(HoldId hold) const {
  const MutexLock lock(mutex_);
  const Entry& found = holds_.at(hold);
  return found.lost ? LeaseId{} : found.lease;
}

HoldTable::Entry HoldTable::at(HoldId hold) const {
  const MutexLock lock(mutex_);
  return holds_.at(hold);
}

Bytes HoldTable::SizeOf(HoldId hold) const {
  const MutexLock lock(mutex_);
  return holds_.at(hold).size;
}

void HoldTable::SetUnclean(HoldId hold, bool unclean) {
  const MutexLock lock(mutex_);
  holds_.at(hold).unclean = unclean;
}

void HoldTable::Resize(HoldId hold, Bytes size, ClaimState state) {
  const MutexLock lock(mutex_);
  Entry& claim = holds_.at(hold);
  claim.size = size;
  claim.state = state;
  claim.resized = true;
  ++removals_;
}

void HoldTable::NoteDrawn(HoldId hold, Bytes size) {
  const MutexLock lock(mutex_);
  Bytes& left = holds_.at(hold).size;
  left -= std::min(left, size);
}

std::uint64_t HoldTable::removals() const {
  const MutexLock lock(mutex_);
  return removals_;
}

void HoldTable::Reconcile(Channel& channel) {
  std::map<LeaseId, Counted> theirs = ListHolds(channel);
  std::vector<Entry> wanted;
  std::vector<Entry> resized;
  {
    const MutexLock lock(mutex_);
    for (auto& [number, hold] : holds_) {
      const auto counted = theirs.find(hold.lease);
      if (counted == theirs.end() || counted->second.count == 0) {
        hold.lease = {};
        hold.lost = some_uncounted_ = true;
        continue;
      }
      --counted->second.count;
      if (hold.fd && std::exchange(counted->second.wants_fd, false)) wanted.push_back(hold);
      if (hold.resized && hold.size > 0) resized.push_back(hold);
    }
  }
  // First, since a published buffer whose last holder lets go without this is lost.
  for (const Entry& hold : wanted) {
    try {
      calls::Deposit(channel, hold.lease, hold.fd->get());
    } catch (const Failure&) {
      if (channel.IsShut()) throw;  // Otherwise, most likely, another holder was quicker.
    }
  }
  std::vector<SlabReturn> surplus;
  for (const auto& [lease, counted] : theirs) {
    surplus.insert(surplus.end(), counted.count, {lease, /*unclean=*/true});
  }
  calls::Release(channel, surplus);
  for (const Entry& hold : resized) calls::SetClaimSize(channel, hold.lease, hold.size, hold.state);
}

void HoldTable::ClaimLost(Channel& channel) {
  std::map<HoldId, Entry> uncounted;
  if (const MutexLock lock(mutex_); some_uncounted_) {
    for (const auto& [number, hold] : holds_) {
      if (hold.lease == LeaseId{} && hold.size > 0) uncounted.emplace(number, hold);
    }
    some_uncounted_ = !uncounted.empty();
  }
  for (const auto& [number, hold] : uncounted) {
    LeaseId claim{};
    try {
      claim =
          calls::ClaimRoom(channel, hold.pool, hold.size, hold.group, {.use = hold.use}, {}).lease;
      if (hold.state.lazy) calls::SetClaimSize(channel, claim, hold.size, hold.state);
    } catch (const Failure&) {
      if (channel.IsShut()) throw;
      continue;  // There may be room at the next heartbeat.
    }
    if (const MutexLock lock(mutex_); holds_.contains(number)) {
      holds_.at(number).lease = claim;
      continue;
    }
    calls::Release(channel, {{{claim, false}}});
  }
}

void HoldTable::SetRevoked(std::vector<std::uint64_t> leases) {
  std::ranges::sort(leases);
  const MutexLock lock(mutex_);
  if (leases == revoked_) return;
  revoked_ = std::move(leases);
  ++revocations_;
}

bool HoldTable::IsRevoked(HoldId hold) const {
  const MutexLock lock(mutex_);
  const auto found = holds_.find(hold);
  return found != holds_.end() &&
         std::ranges::binary_search(revoked_, static_cast<std::uint64_t>(found->second.lease));
}

}  // namespace commpool::client
