// What commpoolctl prints. Each text ends with a newline, and is safe to show on a terminal.
#pragma once

#include <string>

#include "commpool/v1/allocator.pb.h"

namespace commpool::daemon {

std::string Table(const v1::ListPoolsResponse& pools);
std::string Table(const v1::ListLeasesResponse& leases);

// With the field names of allocator.proto. Unlike protobuf's own JSON, it has every field, and
// sizes are numbers.
std::string Json(const v1::ListPoolsResponse& pools);
std::string Json(const v1::ListLeasesResponse& leases);

}  // namespace commpool::daemon
