// The environment variables that control the simulation. README.md describes them.
//
// Each is read anew every time, so that a test can change it. A bad value ends the process with a
// message, since callers such as torch would take an error for "there is no GPU".
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace commpool::sim {

std::string_view Setting(const char* name, std::string_view otherwise = {});

// `name` is for the message. A size may have a unit, such as "256MiB". Only an integer may be
// negative.
double ParseNumber(std::string_view name, std::string_view text);
double ParseSize(std::string_view name, std::string_view text);
std::int64_t ParseInteger(std::string_view name, std::string_view text);

[[noreturn]] void RejectSetting(const std::string& why);

std::size_t GpuBytes();
std::size_t ContextBytes();
std::size_t CommunicatorBytes();
double CollectiveSpeed();
double Slowdown();
double Patience();
std::uint64_t Seed();
int NcclVersion();  // As ncclGetVersion gives it.
bool HasImexChannel();
bool HasMulticast();
bool HasForeignPids();

// A copy, a fill or a pin of less takes no time, and is never hollow.
inline constexpr std::size_t kLeastTimedBytes = 1 << 20;

// Whether work on `size` bytes only takes its time, and leaves the bytes alone.
bool IsHollow(std::size_t size);

// Reads all of the above, so that a bad value shows at the start.
void CheckSettings();

}  // namespace commpool::sim
