// commpoolctl's calls to the daemon.
#pragma once

#include <filesystem>
#include <string>

#include "commpool/v1/allocator.pb.h"

namespace commpool::daemon {

// Both throw Failure, saying what to do, if the daemon in `dir` is missing, silent or refuses.

v1::ListPoolsResponse FetchPools(const std::filesystem::path& dir);

// Every page, joined. An empty `pool` means all of them.
v1::ListLeasesResponse FetchLeases(const std::filesystem::path& dir, const std::string& pool);

}  // namespace commpool::daemon
