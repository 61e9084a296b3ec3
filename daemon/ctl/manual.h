// The parts of the man pages that repeat --help.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace commpool::daemon::ctl {

// `page` with the commands of `commpoolctl` in place of @COMMANDS@, and the options of commpoold in
// place of @OPTIONS@.
std::string FillManPage(const std::string& page, const CLI::App& commpoolctl);

}  // namespace commpool::daemon::ctl
