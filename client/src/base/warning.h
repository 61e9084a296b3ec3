// Warnings, such as of what makes NCCL accept a registration and then not use it.
#pragma once

namespace commpool::client {

using WarningHandler = void (*)(const char* text);

// Null restores the default, which writes to stderr.
void SetWarningHandler(WarningHandler handler);

// REQUIRES: no lock is held.
void Warn(const char* text);
// The same, but gives each `text`, which lives for ever, only once in a process.
void WarnOnce(const char* text);

}  // namespace commpool::client
