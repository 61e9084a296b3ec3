// What must be true of any ledger, whatever it has been told. Each check throws std::logic_error.
#pragma once

#include <stdexcept>

#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

template <typename... Parts>
void Require(bool holds, const Parts&... otherwise) {
  if (!holds) throw std::logic_error(Cat(otherwise...));
}

// Its leases, sessions, pools and tenants agree with each other, and operators can be shown them.
void CheckInvariants(const Ledger& ledger);

// Nothing is held, waited for or counted against a tenant.
void CheckEmpty(const Ledger& ledger);

}  // namespace commpool::daemon
