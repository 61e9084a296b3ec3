// doctor's checks of the CUDA driver and of NCCL.
#include <pwd.h>

#include <cstdlib>
#include <fstream>

#include "common/cuda_driver.h"
#include "common/cuda_memory.h"
#include "common/nccl_settings.h"
#include "common/posix.h"
#include "daemon/ctl/doctor_checks.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

using enum Verdict;

constexpr const char* kRepairDriver =
    "Check that nvidia-smi works for this user, and read the kernel's log.";

// Returns how many GPUs this process sees.
int CheckDriver(const Reach& reach, Findings& findings) {
  try {
    int version = 0;
    int count = 0;
    COMMPOOL_CUDA(cuDriverGetVersion, &version);
    COMMPOOL_CUDA(cuDeviceGetCount, &count);
    if (count == 0) throw Failure(Code::kNotFound, "the driver shows no GPU");
    findings.push_back(
        {"driver", kOk,
         Cat("CUDA ", version / 1000, ".", version % 1000 / 10, ", ", Count(count, "GPU"))});
    return count;
  } catch (const Failure& failure) {
    const bool node_has_gpus =
        reach.pools.pools_size() > 1 || ::access("/dev/nvidiactl", F_OK) == 0;
    findings.push_back({"driver", node_has_gpus ? kWarning : kNote, failure.what(),
                        "From here only host memory can be leased. For a GPU, check nvidia-smi, "
                        "CUDA_VISIBLE_DEVICES, and that the job or container was given one."});
    return 0;
  }
}

Finding CheckGpu(int ordinal, const Reach& reach) {
  std::string name = Cat("cuda:", ordinal);
  try {
    const Gpu gpu = FindGpu(ordinal);
    name += Cat(" (", ShortName(gpu.uuid), ")");
    int exports = 0;
    COMMPOOL_CUDA(cuDeviceGetAttribute, &exports,
                  CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu.device);
    if (exports == 0) {
      return {"gpu", kProblem, Cat(name, " cannot share memory through an fd"),
              "commpool cannot use this GPU with this driver. Try a newer driver."};
    }
    if (!reach.session) return {"gpu", kOk, Cat(name, " can share memory through an fd")};
    reach.session->OpenPool(gpu.uuid);
    return {"gpu", kOk, Cat("this user may lease on ", name)};
  } catch (const Failure& failure) {
    const char* advice = kRepairDriver;
    if (failure.code() == Code::kPermissionDenied) {
      advice = "Your user, job or container needs that file, readable and writable, at that path.";
    } else if (failure.code() == Code::kFailedPrecondition) {
      advice = "Read the daemon's log. It must start after the driver, and see this GPU and NVML.";
    }
    return {"gpu", kProblem, Cat(name, ": ", failure.what()), advice};
  }
}

Finding CheckReexport(const ReexportProbe& probe) {
  try {
    if (const std::optional<std::string> refusal = probe.Run()) {
      return {"re-export", kOk,
              Cat("refused (", *refusal,
                  "), so trainers create the slabs that they register and "
                  "deposit them with the daemon")};
    }
    return {"re-export", kOk, "allowed, so NCCL can register the slabs that the daemon creates"};
  } catch (const Failure& failure) {
    if (failure.code() == Code::kOutOfMemory) {
      return {"re-export", kWarning, Cat("not probed: ", failure.what()),
              "cuda:0 is full. Try again when it has room."};
    }
    return {"re-export", kProblem,
            Cat("cannot pass GPU memory between processes: ", failure.what()), kRepairDriver};
  }
}

}  // namespace

void CheckGpus(ReexportProbe& probe, const Reach& reach, Findings& findings) {
  int count = 0;
  if (probe.WaitForChild()) {
    count = CheckDriver(reach, findings);
  } else {
    findings.push_back(
        {"driver", kProblem, "it hung or crashed a process that used it", kRepairDriver});
  }
  for (int ordinal = 0; ordinal < count; ++ordinal) findings.push_back(CheckGpu(ordinal, reach));
  findings.push_back(count > 0 ? CheckReexport(probe)
                               : Finding{"re-export", kNote, "not probed: it needs a GPU"});
}

std::vector<std::string> LoadNcclFiles() {
  std::vector<std::string> files;
  if (const std::string chosen = Environment("NCCL_CONF_FILE"); !chosen.empty()) {
    files.emplace_back(chosen);
  } else if (const passwd* user = ::getpwuid(::getuid())) {
    files.push_back(Cat(user->pw_dir, "/.nccl.conf"));
  }
  files.emplace_back("/etc/nccl.conf");
  std::erase_if(files, [](const std::string& path) { return ::access(path.c_str(), R_OK) != 0; });

  for (const std::string& path : files) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      const std::size_t equals = line.find('=');
      if (!line.starts_with("NCCL_") || equals == std::string::npos) continue;
      ::setenv(line.substr(0, equals).c_str(), line.substr(equals + 1).c_str(), /*replace=*/0);
    }
  }
  return files;
}

void CheckNccl(const std::vector<std::string>& files, Findings& findings) {
  std::string places = "this environment";
  for (const std::string& file : files) places += " or " + file;
  const std::size_t before = findings.size();
  for (const bool windows : {false, true}) {
    for (const char* obstacle : RegistrationObstacles({.windows = windows})) {
      findings.push_back(
          {"nccl", kWarning, obstacle,
           Cat("It is set in ", places, ". Jobs run, but ", windows ? "symmetric" : "local",
               " registration gains them nothing.")});
    }
  }
  if (findings.size() == before) {
    findings.push_back(
        {"nccl", kOk, Cat("nothing in ", places, " turns registration off on one node")});
  }
}

}  // namespace commpool::daemon::ctl
