// What commpoolctl prints for people. Each text ends with a newline, and is safe on a terminal.
#pragma once

#include <string>

#include "daemon/ctl/snapshot.h"

namespace commpool::daemon::ctl {

// The pools; then, if there are any, the GPUs' processes, each pool's largest holders, and the
// waiters.
std::string Table(const Snapshot& snapshot);

std::string Table(const v1::ListLeasesResponse& leases);
std::string Table(const v1::ListWaitersResponse& waiters);
std::string Table(const v1::ListQuotasResponse& quotas);
std::string Table(const v1::ListSharesResponse& shares);

std::string Line(const v1::Event& event);

// Writes "commpoolctl: ..." to standard error.
void Complain(const std::string& message);

}  // namespace commpool::daemon::ctl
