// The names, labels and help of every metric. docs/monitoring.md lists them too.
#pragma once

#include <prometheus/metric_family.h>

#include <vector>

#include "daemon/metrics/snapshot.h"

namespace commpool::daemon {

// `snapshot` is null if the ledger did not answer. Every label's values are known at the start, and
// each series is there from then on, so that the first event shows as a rise.
std::vector<prometheus::MetricFamily> Families(const MetricsSnapshot* snapshot);

}  // namespace commpool::daemon
