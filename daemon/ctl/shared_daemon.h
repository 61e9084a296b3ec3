// The daemon of `commpoolctl run --turns`: the node's, or one that a user's commands share.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "daemon/ctl/child.h"

namespace commpool::daemon::ctl {

// Where to look if no --dir is given: DefaultDir(), unless $COMMPOOL_DIR is unset and only the
// daemon of this user's --turns commands is running.
std::filesystem::path FindDaemon();

// Each command holds a shared lock on a file in the daemon's directory. A process of its own, the
// keeper, starts the daemon again if it dies, and stops it once nobody holds that lock.
class SharedDaemon {
 public:
  // `dir` may be empty. `flags` are for a daemon that this has to start. Throws if none starts.
  // REQUIRES: this process has one thread.
  SharedDaemon(const Signals& signals, const std::string& dir,
               const std::vector<std::string>& flags);

  const std::filesystem::path& dir() const { return dir_; }
  // Whether it was started for this command.
  bool is_new() const { return is_new_; }
  // The daemon stays while any copy of this fd is open. It is -1 for the node's.
  int in_use() const { return in_use_.get(); }

 private:
  std::filesystem::path dir_;
  Fd in_use_;
  bool is_new_ = false;
};

}  // namespace commpool::daemon::ctl
