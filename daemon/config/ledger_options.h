// What a Config comes to on this node's devices.
#pragma once

#include "daemon/config/config.h"
#include "daemon/ledger/ledger.h"
#include "daemon/slabs/device.h"

namespace commpool::daemon {

// `fds` is the daemon's limit on open files. Logs each pool's limit, and each quota that names a
// GPU which is not here: one that has failed must not keep the daemon from serving the others.
LedgerOptions OptionsFor(const Config& config, const Devices& devices, int fds);

}  // namespace commpool::daemon
