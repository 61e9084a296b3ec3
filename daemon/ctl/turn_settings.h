// The environment that makes a command's PyTorch processes take turns.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace commpool::daemon::ctl {

// The variables to set, but for those that name a directory. It says what it turns off, and throws
// if the command cannot take turns.
std::map<std::string, std::string> TurnSettings(const std::vector<std::string>& command,
                                                int priority);

}  // namespace commpool::daemon::ctl
