#include "tests/sim/driver/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "common/bytes.h"
#include "common/failure.h"

namespace commpool::sim {
namespace {

constexpr int kBadSettingStatus = 2;

constexpr std::array<std::pair<std::string_view, double>, 10> kSizeUnits = {{{"", 1},
                                                                             {"B", 1},
                                                                             {"KiB", 0x1p10},
                                                                             {"MiB", 0x1p20},
                                                                             {"GiB", 0x1p30},
                                                                             {"TiB", 0x1p40},
                                                                             {"KB", 1e3},
                                                                             {"MB", 1e6},
                                                                             {"GB", 1e9},
                                                                             {"TB", 1e12}}};

[[noreturn]] void RejectValue(std::string_view name, std::string_view text, const char* expected) {
  RejectSetting(Cat(name, " must be ", expected, ", not \"", text, '"'));
}

// Takes a finite number off the front of `text`. It is negative if there is none.
double TakeNumber(std::string_view& text) {
  double number = -1;
  text.remove_prefix(std::from_chars(text.begin(), text.end(), number).ptr - text.begin());
  return std::isfinite(number) ? number : -1;
}

// An empty value counts as none.
template <typename Value>
Value ParsedSetting(Value (*parse)(std::string_view, std::string_view), const char* name,
                    std::string_view otherwise) {
  const std::string_view text = Setting(name);
  return parse(name, text.empty() ? otherwise : text);
}

std::size_t SizeSetting(const char* name, std::string_view otherwise) {
  const double size = ParsedSetting(ParseSize, name, otherwise);
  if (size > static_cast<double>(kMaxSize)) RejectValue(name, Setting(name), "at most 256TiB");
  return static_cast<std::size_t>(size);
}

bool SwitchSetting(const char* name) {
  const std::string_view text = Setting(name);
  if (!text.empty() && text != "0" && text != "1") RejectValue(name, text, "0 or 1");
  return text == "1";
}

}  // namespace

std::string_view Setting(const char* name, std::string_view otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : otherwise;
}

double ParseNumber(std::string_view name, std::string_view text) {
  std::string_view rest = text;
  const double number = TakeNumber(rest);
  if (number < 0 || !rest.empty()) RejectValue(name, text, "a number that is not negative");
  return number;
}

double ParseSize(std::string_view name, std::string_view text) {
  std::string_view unit = text;
  const double number = TakeNumber(unit);
  const auto* found = std::ranges::find(kSizeUnits, unit, [](auto each) { return each.first; });
  if (number < 0 || found == kSizeUnits.end()) {
    RejectValue(name, text, "a number of bytes, such as 4096, 55e9 or 256MiB");
  }
  return number * found->second;
}

std::int64_t ParseInteger(std::string_view name, std::string_view text) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) RejectValue(name, text, "a whole number");
  return number;
}

// Not exit(), whose handlers would wait for the simulation's lock.
void RejectSetting(const std::string& why) {
  std::fprintf(stderr, "simulated driver: %s\n", why.c_str());
  std::_Exit(kBadSettingStatus);
}

std::size_t GpuBytes() { return SizeSetting("COMMPOOL_SIM_GPU_BYTES", "16GiB"); }
std::size_t ContextBytes() { return SizeSetting("COMMPOOL_SIM_CONTEXT_BYTES", "0"); }
std::size_t CommunicatorBytes() { return SizeSetting("COMMPOOL_SIM_COMMUNICATOR_BYTES", "0"); }

double CollectiveSpeed() {
  const char* name = "COMMPOOL_SIM_LINK_BYTES_PER_SECOND";
  const double speed = ParsedSetting(ParseSize, name, "1e11");
  if (speed == 0) RejectValue(name, Setting(name), "more than 0");
  return speed;
}

double Slowdown() { return ParsedSetting(ParseNumber, "COMMPOOL_SIM_SLOWDOWN", "1"); }
double Patience() { return ParsedSetting(ParseNumber, "COMMPOOL_SIM_PATIENCE", "60"); }
std::uint64_t Seed() { return ParsedSetting(ParseInteger, "COMMPOOL_SIM_SEED", "0"); }

int NcclVersion() {
  return static_cast<int>(ParsedSetting(ParseInteger, "COMMPOOL_SIM_NCCL_VERSION", "23007"));
}

bool HasImexChannel() { return SwitchSetting("COMMPOOL_SIM_IMEX"); }
bool HasMulticast() { return SwitchSetting("COMMPOOL_SIM_MULTICAST"); }
bool HasForeignPids() { return SwitchSetting("COMMPOOL_SIM_FOREIGN_PIDS"); }

bool IsHollow(std::size_t size) {
  return size >= kLeastTimedBytes && SwitchSetting("COMMPOOL_SIM_HOLLOW");
}

void CheckSettings() {
  GpuBytes();
  ContextBytes();
  CommunicatorBytes();
  CollectiveSpeed();
  Slowdown();
  Patience();
  Seed();
  NcclVersion();
  HasImexChannel();
  HasMulticast();
  HasForeignPids();
  IsHollow(kLeastTimedBytes);
}

}  // namespace commpool::sim
