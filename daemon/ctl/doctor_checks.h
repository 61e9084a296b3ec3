// The checks of `commpoolctl doctor`. Each does what it can with whatever is within reach.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "commpool/v1/allocator.pb.h"
#include "daemon/ctl/doctor_session.h"
#include "daemon/ctl/finding.h"
#include "daemon/ctl/reexport_probe.h"

namespace commpool::daemon::ctl {

// What could be had of the daemon.
struct Reach {
  std::unique_ptr<TrialSession> session;  // Null if client.sock gave none.
  std::optional<v1::Daemon> daemon;       // Nullopt unless control.sock or status.sock answered.
  v1::ListPoolsResponse pools;
  v1::ListCardsResponse cards;
};

// The sockets, their permissions, the PID namespace, the versions, the pools and their cards.
Reach CheckDaemon(const std::filesystem::path& dir, Findings& findings);

// The driver, each GPU, and the re-export probe.
void CheckGpus(ReexportProbe& probe, const Reach& reach, Findings& findings);

// Copies NCCL's files of settings into the environment, as NCCL does, and returns those that exist.
// REQUIRES: this process has one thread.
std::vector<std::string> LoadNcclFiles();

void CheckNccl(const std::vector<std::string>& files, Findings& findings);

}  // namespace commpool::daemon::ctl
