// What --json prints. Each text is ASCII, so it is safe on a terminal, and ends with a newline.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "daemon/ctl/finding.h"
#include "daemon/ctl/snapshot.h"

namespace commpool::daemon::ctl {

// With the field names of allocator.proto. Unlike protobuf's own JSON, it has every field but a
// page token, and sizes are numbers.
std::string Json(const google::protobuf::Message& message);
std::string JsonLine(const google::protobuf::Message& message);
std::string JsonLine(const std::vector<std::pair<std::string, std::string>>& fields);

// "pools", "holders" and "waiters".
std::string StatusJson(const Snapshot& snapshot);
// The same, with "leases" and "daemon".
std::string TopJson(const Snapshot& snapshot);

std::string Json(const Findings& findings, bool healthy);

}  // namespace commpool::daemon::ctl
