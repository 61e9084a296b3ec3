// The ledger's things as allocator.proto shows them.
#pragma once

#include <optional>
#include <string>

#include "commpool/v1/allocator.pb.h"
#include "daemon/engine/history.h"
#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

google::protobuf::Duration ToProto(Duration duration);
v1::Pool ToProto(const Ledger& ledger, PoolId pool);
v1::Lease ToProto(const Ledger& ledger, const Lease& lease);
v1::Waiter ToProto(const Ledger& ledger, const Waiter& waiter);
v1::Region ToProto(const Ledger& ledger, const Ledger::Session& session, const RegionUse& region);
v1::Event ToProto(const Ledger& ledger, const Event& event);
v1::HistoryEntry ToProto(const Ledger& ledger, History::Id id, const HistoryEntry& entry,
                         WallTime now);
// REQUIRES: there is such a quota, in a pool that exists.
v1::Quota QuotaToProto(const Ledger& ledger, const Rules::QuotaKey& key);
v1::Share ShareToProto(const Ledger& ledger, const Rules::Share& share);

// The pool that a request's `pool` filter names; nullopt, for every pool, if it is empty.
std::optional<PoolId> PoolFilter(const Ledger& ledger, const std::string& name);

}  // namespace commpool::daemon
