// What the probe's experiments are made of. Every process of an experiment is the probe started
// again in a role, and what a role maps goes with its process.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "common/posix.h"
#include "tests/support/gpu.h"
#include "tests/support/subprocess.h"

namespace commpool::probe {

using Handle = CUmemGenericAllocationHandle;
using Roles = std::map<std::string, std::function<void()>>;

// The experiments, and the roles that they start.
Roles MemoryRoles();
Roles NcclRoles();

inline constexpr std::size_t kSize = 256 << 20;  // Large enough to stand out in NVML's figures.
inline constexpr std::uint8_t kPattern = 0x5a;

void LogLine(const std::string& line);

template <typename... Parts>
void Log(const Parts&... parts) {
  LogLine(Cat(parts...));
}

// An answer. The bundle's report collects these lines.
template <typename... Parts>
void Finding(const Parts&... parts) {
  Log("finding: ", parts...);
}

// Throws unless what commpool relies on holds.
void Rely(bool holds, const std::string& what);

// Logs the result, and returns whether it is success.
bool Logged(CUresult result, const char* call);

#define PROBE_TRY(name, ...) ::commpool::probe::Logged(Cuda().name(__VA_ARGS__), #name)
#define PROBE_MUST(name, ...) ::commpool::probe::Rely(PROBE_TRY(name, __VA_ARGS__), #name)

// As commpoold does these, on device 0, of kSize bytes.
Handle Create();
Handle Import(const Fd& fd);
Fd TryExport(Handle handle);  // Empty if refused.
std::byte* Map(Handle handle, CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
void Unmap(std::byte* data);

// Of the first 2 MiB of the memory.
void Fill(std::byte* data, std::uint8_t value);
bool Holds(const std::byte* data, std::uint8_t value);

// This process's context on device 0, made at the first call and current from then on.
const testing::Context& UseContext();

// Device 0's used memory in MiB, by NVML, which needs no context. Other jobs on the card show too.
std::int64_t UsedMiB();

// One end of the line between a role and the process that started it.
class Line {
 public:
  struct Note {
    std::string text;
    Fd fd;
  };

  explicit Line(Fd socket) : socket_(std::move(socket)) {}

  void Send(const std::string& text, const Fd& fd = {}) const;
  // Throws if the other end is gone or stays silent.
  Note Receive() const;

 private:
  Fd socket_;
};

// The line to the process that started this one.
const Line& Parent();

class Child {
 public:
  explicit Child(const std::string& role, const testing::Environment& environment = {})
      : Child(role, environment, NewSockets()) {}

  const Line& line() const { return line_; }
  void Kill() { process_.Kill(); }
  // Whether it ended by itself, in time, with status 0.
  bool Succeeds(int seconds = 40);

 private:
  static std::pair<Fd, Fd> NewSockets();
  Child(const std::string& role, const testing::Environment& environment,
        std::pair<Fd, Fd> sockets);

  Line line_;
  testing::Subprocess process_;
};

}  // namespace commpool::probe
