// Warnings, such as of what makes NCCL accept a registration and then not use it.
#pragma once

#include "commpool/commpool.h"

namespace commpool::client {

// Null restores the default, which writes to stderr.
void SetWarningHandler(commpool_warning_handler handler);

// Gives each `text`, which lives for ever, once in a process. REQUIRES: no lock is held.
void WarnOnce(const char* text);

}  // namespace commpool::client
