// `commpoolctl run`: one command, with a private daemon or taking turns.
#pragma once

#include <string>
#include <vector>

#include "daemon/ctl/options.h"

namespace commpool::daemon::ctl {

// Starts the commpoold that lies beside this program, in `options.dir` or, if that is empty, in a
// new temporary directory. Runs `command` with COMMPOOL_DIR set, passing signals on to it, and then
// stops the daemon. Returns the command's exit status as a shell would. Throws if the daemon does
// not start.
//
// REQUIRES: this process has one thread.
int RunWithDaemon(const Options& options, const std::vector<std::string>& daemon_flags,
                  const std::vector<std::string>& command);

// The same for --turns, whose daemon is a SharedDaemon.
int RunInTurns(const Options& options, const std::vector<std::string>& daemon_flags,
               const std::vector<std::string>& command);

}  // namespace commpool::daemon::ctl
