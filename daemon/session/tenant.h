// Who a process's leases and warm slabs belong to.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

namespace commpool::daemon {

// "uid:1000", narrowed to "uid:1000/slurm:4242" or "uid:1000/pod:<UID>" if `cgroups`, the text of
// /proc/PID/cgroup, shows a Slurm job or a Kubernetes pod. The outermost one counts, since a job
// may name the cgroups under its own.
std::string TenantOf(uid_t uid, std::string_view cgroups);

// The same for a running process. One that cannot be seen, such as pid 0, has its uid alone.
std::string TenantOfProcess(uid_t uid, pid_t pid);

}  // namespace commpool::daemon
