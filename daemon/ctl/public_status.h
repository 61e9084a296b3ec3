// What a user who is no operator can read of the daemon.
#pragma once

#include <filesystem>
#include <optional>

#include "commpool/v1/allocator.pb.h"
#include "daemon/base/units.h"

namespace commpool::daemon::ctl {

// Reads status.sock. Nullopt if this user may use control.sock instead, or may use neither. Throws
// Failure, saying what to do, if the daemon is missing or silent.
std::optional<v1::Status> ReadPublicStatus(const std::filesystem::path& dir, Duration timeout);

}  // namespace commpool::daemon::ctl
