// A GPU and its processes, as allocator.proto shows them.
#pragma once

#include "commpool/v1/allocator.pb.h"
#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

v1::Card CardToProto(const Ledger& ledger, PoolId pool);

}  // namespace commpool::daemon
