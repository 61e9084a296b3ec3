// What the kernel lets this process's neighbours have.
#pragma once

#include <filesystem>
#include <optional>

#include "common/bytes.h"

namespace commpool::daemon {

// The lowest memory limit of the cgroups that this process shares with its clients, as in a
// container or a Slurm job. Pages are charged to the clients, so there is none if it is alone in
// its cgroup, as a service is.
std::optional<Bytes> SharedMemoryLimit(const std::filesystem::path& root = "/");

}  // namespace commpool::daemon
