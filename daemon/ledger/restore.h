// From one daemon's accounts to the next one's tables.
#pragma once

#include <vector>

#include "daemon/ledger/accounts.h"
#include "daemon/ledger/room_requests.h"

namespace commpool::daemon {

// As Ledger::Restore, but for the rules. REQUIRES: the tables are empty.
std::vector<LeaseId> RestoreTables(const Accounts& accounts, Context& context,
                                   SessionTable& sessions, LeaseTable& leases,
                                   RoomRequests& requests);

}  // namespace commpool::daemon
