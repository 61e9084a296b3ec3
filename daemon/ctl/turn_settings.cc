#include "daemon/ctl/turn_settings.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <filesystem>

#include "common/posix.h"
#include "daemon/ctl/report.h"

namespace commpool::daemon::ctl {
namespace {

// In an installed prefix, a build or the GPU bundle, and the wheel.
std::string FindPreload() {
  const auto root = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  for (const char* folder : {COMMPOOL_LIBDIR, "lib", ""}) {
    std::string path = root / folder / "libcommpool_turns.so";
    if (!std::filesystem::exists(path)) continue;
    if (path.find_first_of(" :") == std::string::npos) return path;
    throw Failure(Code::kUnsupported, "cannot preload ", path, ", since LD_PRELOAD has no way to ",
                  "write a space or a colon. Install commpool in another directory.");
  }
  throw Failure(Code::kNotFound, "--turns needs libcommpool_turns.so, which is not in ",
                root / COMMPOOL_LIBDIR, ". Install commpool's library too.");
}

}  // namespace

std::map<std::string, std::string> TurnSettings(const std::vector<std::string>& command,
                                                int priority) {
  const std::string others = Environment("LD_PRELOAD");
  std::map<std::string, std::string> settings = {
      {"LD_PRELOAD", FindPreload() + (others.empty() ? "" : ":") + others},
      {"COMMPOOL_TURNS_PRIORITY", Cat(priority)},
      // NCCL would register a captured collective's memory, and go on using it after it has moved.
      {"NCCL_GRAPH_REGISTER", "0"},
      {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "0"}};
  if (Environment("COMMPOOL_JOB").empty()) {
    const auto script = std::ranges::find_if(
        command, [](const std::string& word) { return word.ends_with(".py"); });
    settings["COMMPOOL_JOB"] =
        std::filesystem::path(script != command.end() ? *script : command.front()).filename();
  }
  for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    std::string value = absl::StrReplaceAll(Environment(name), {{" ", ""}});
    if (value.find("backend:cudaMallocAsync") != std::string::npos) {
      throw Failure(Code::kUnsupported, "--turns needs torch's own allocator. Remove ",
                    "backend:cudaMallocAsync from ", name, ".");
    }
    if (absl::StrReplaceAll({{"expandable_segments:True", "expandable_segments:False"}}, &value)) {
      Complain("expandable_segments is turned off, since such memory cannot take turns.");
      settings[name] = value;
    }
  }
  return settings;
}

}  // namespace commpool::daemon::ctl
