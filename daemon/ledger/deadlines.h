// Expiry: which of many deadlines has passed.
#pragma once

#include <optional>
#include <set>
#include <unordered_map>
#include <utility>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// At most one deadline for each key. Every call takes O(log n).
template <typename Key>
class Deadlines {
 public:
  // Sets the key's deadline, or moves it.
  void Set(Key key, Time when) {
    const auto [entry, added] = by_key_.try_emplace(key, when);
    if (added) return void(in_order_.emplace(when, key));
    auto node = in_order_.extract({std::exchange(entry->second, when), key});
    node.value().first = when;
    in_order_.insert(std::move(node));
  }

  // Does nothing if the key has no deadline.
  void Clear(Key key) {
    if (const auto entry = by_key_.extract(key)) in_order_.erase({entry.mapped(), key});
  }

  std::optional<Time> Find(Key key) const {
    const auto entry = by_key_.find(key);
    return entry == by_key_.end() ? std::nullopt : std::optional(entry->second);
  }

  // Clears and returns the key with the earliest deadline, if that is `now` or before.
  std::optional<Key> TakeDue(Time now) {
    if (in_order_.empty() || in_order_.begin()->first > now) return std::nullopt;
    const Key key = in_order_.begin()->second;
    Clear(key);
    return key;
  }

 private:
  std::unordered_map<Key, Time> by_key_;
  std::set<std::pair<Time, Key>> in_order_;
};

}  // namespace commpool::daemon
