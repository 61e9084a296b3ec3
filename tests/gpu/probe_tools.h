// What the probe's experiments are made of. Every process of an experiment is the probe started
// again in a role, and what a role maps goes with its process.
#pragma once

#include <sys/mman.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "common/posix.h"
#include "tests/support/gpu.h"
#include "tests/support/subprocess.h"

namespace commpool::probe {

using Handle = CUmemGenericAllocationHandle;

enum class Kind {
  kExperiment,
  kMistake,  // An experiment with calls that the simulated driver may count as violations.
  kTiming,   // One that reads none of the bytes that it copies.
  kHelper,   // An experiment starts it.
};

struct Role {
  std::string name;
  std::function<void()> run;
  Kind kind = Kind::kExperiment;
};
using Roles = std::vector<Role>;

Roles MemoryRoles();
Roles NcclRoles();
Roles CallRoles();
Roles LinkRoles();
Roles CostRoles();

inline constexpr std::size_t kSize = 256 << 20;  // Large enough to stand out in NVML's figures.
inline constexpr std::uint8_t kPattern = 0x5a;

void LogLine(const std::string& line);

template <typename... Parts>
void Log(const Parts&... parts) {
  LogLine(Cat(parts...));
}

// Prints a result, for a section of answers.json. See answers.py.
void Record(const char* section, const std::string& name, const nlohmann::json& value);

// What the simulated driver must answer too.
inline void Answer(const std::string& name, const nlohmann::json& value) {
  Record("answers", name, value);
}

// "SUCCESS", "INVALID_VALUE" and so on.
std::string NameOf(CUresult result);

double SecondsOf(const std::function<void()>& work);

// How often to repeat a measurement: `on_hardware` times, and twice on the simulated driver.
int Repeats(int on_hardware);

// Throws unless what commpool relies on holds.
void Rely(bool holds, const std::string& what);

// Logs the result, and returns whether it is success.
bool Logged(CUresult result, const char* call);

#define PROBE_TRY(name, ...) ::commpool::probe::Logged(Cuda().name(__VA_ARGS__), #name)
#define PROBE_MUST(name, ...) ::commpool::probe::Rely(PROBE_TRY(name, __VA_ARGS__), #name)

// What commpool asks cuMemCreate for on device 0, with or without fabric handles.
CUmemAllocationProp Properties(bool fabric);
inline constexpr CUmemAccessDesc kReadWrite{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                                            CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

// As commpoold does these, on device 0.
Handle Create(std::size_t size = kSize);
Handle Import(const Fd& fd);
Fd TryExport(Handle handle);  // Empty if refused.
CUdeviceptr Reserve(std::size_t size = kSize);
std::byte* Map(Handle handle, std::size_t size = kSize,
               CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
void Unmap(std::byte* data);

// Takes the card's memory for the rest of this process's life, but for about `spare` bytes.
void FillCard(std::size_t spare);

// Shared memory with no pages yet, as a new slab of the host pool is.
Fd NewMemfd(std::size_t size = kSize);
std::byte* MapOnHost(const Fd& fd, std::size_t size = kSize,
                     int protection = PROT_READ | PROT_WRITE, int sharing = MAP_SHARED);
CUresult Pin(void* host, std::size_t size = kSize, unsigned flags = 0);
// A new slab, mapped and pinned.
std::byte* NewPinned(std::size_t size = kSize);

// Of the first 2 MiB of the memory.
void Fill(std::byte* data, std::uint8_t value);
bool Holds(const std::byte* data, std::uint8_t value);

// This process's context on device 0, made at the first call and current from then on.
const testing::Context& UseContext();

// Device 0's used memory, by NVML, which needs no context. Other jobs on the card show too.
std::int64_t UsedBytes();
// The same once it has stopped changing. The driver frees a dead process's memory a moment late.
std::int64_t SettledBytes();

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
