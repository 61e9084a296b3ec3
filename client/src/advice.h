// Warns of what makes NCCL accept a registration and then not use it.
#pragma once

#include "client/src/session.h"
#include "commpool/commpool.h"

namespace commpool::client {

// Null restores the default, which writes to stderr.
void SetWarningHandler(commpool_warning_handler handler);

// Call it once a communicator exists: NCCL copies nccl.conf into the environment as it starts.
// Each cause is reported once in a process.
void AdviseOnRegistration(Mode mode, int nccl_version, bool several_nodes);

}  // namespace commpool::client
