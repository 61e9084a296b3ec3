#include "daemon/record/changes.h"

#include <algorithm>
#include <vector>

#include "daemon/record/record_format.h"

namespace commpool::daemon {
namespace {

void Encode(LeaseId id, const Ledger& ledger, const InodeOf& inode_of, std::string& out) {
  const auto found = ledger.leases().find(id);
  if (found == ledger.leases().end()) {
    const std::optional<SavedLease> waiter = ledger.SavePlace(id);
    return waiter ? EncodeWaiter(*waiter, out) : EncodeEnd(id, out);
  }
  SavedLease saved = ledger.Save(found->second);
  saved.inode = inode_of(found->second.slab);
  EncodeLease(saved, out);
}

// A restored lease starts as active, so expiry needs no entry.
bool OnlyExpiry(const Event& event) {
  const LeaseState state = event.lease.state;
  return event.cause != Cause::kGranted && event.cause != Cause::kShrunk &&
         event.cause != Cause::kGrown &&
         (state == LeaseState::kActive || state == LeaseState::kExpired);
}

}  // namespace

std::string EncodeLedger(std::uint64_t daemon_id, std::string_view boot_id, const Ledger& ledger,
                         const InodeOf& inode_of) {
  std::string bytes;
  EncodeHead(daemon_id, boot_id, ledger.last_lease(), bytes);
  EncodeRules(ledger.policy().live, bytes);
  for (const auto& [id, lease] : ledger.leases()) Encode(id, ledger, inode_of, bytes);
  for (const SavedLease& waiter : ledger.SaveLine()) EncodeWaiter(waiter, bytes);
  return bytes;
}

std::string EncodeChanges(const Effects& effects, const Ledger& ledger, const InodeOf& inode_of) {
  std::vector<LeaseId> changed;
  std::string bytes;
  for (const Effect& effect : effects) {
    if (const auto* event = std::get_if<Event>(&effect)) {
      if (!OnlyExpiry(*event)) changed.push_back(event->lease.id);
    } else if (const auto* changed_lease = std::get_if<LeaseChanged>(&effect)) {
      changed.push_back(changed_lease->lease);
    } else if (const auto* opened = std::get_if<Opened>(&effect)) {
      changed.push_back(opened->lease.id);
    } else if (std::holds_alternative<NewRules>(effect)) {
      EncodeRules(ledger.policy().live, bytes);
    }
  }
  // Ends come before the grants that took their room, so a torn write never overcharges a pool.
  std::ranges::sort(changed, {},
                    [&](LeaseId id) { return std::pair(ledger.leases().contains(id), id); });
  changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
  for (const LeaseId id : changed) Encode(id, ledger, inode_of, bytes);
  return bytes;
}

}  // namespace commpool::daemon
