// The commands that talk to a daemon. Each prints its result and returns an exit status, or throws.
#pragma once

#include "daemon/ctl/options.h"

namespace commpool::daemon::ctl {

// show.cc
int ShowStatus(const Options& options);
int ShowLeases(const Options& options);
int ShowWaiters(const Options& options);
int ListQuotas(const Options& options);
int ListShares(const Options& options);
int WatchEvents(const Options& options);

// history.cc. With `options.timeline` it writes that file, and prints nothing.
int ShowHistory(const Options& options);

// top.cc
int Top(const Options& options);

// doctor.cc. REQUIRES: this process has one thread.
int Doctor(const Options& options);

// reclaim.cc
int Revoke(const Options& options);
int Drain(const Options& options);

// tenants.cc
int SetQuota(const Options& options);
int ClearQuota(const Options& options);
int AddShare(const Options& options);
int RemoveShare(const Options& options);

}  // namespace commpool::daemon::ctl
