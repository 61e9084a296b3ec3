#include "tests/sim/driver/pinning.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/costs.h"
#include "tests/sim/driver/gpus.h"
#include "tests/sim/driver/machine_file.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

// Page numbers, in the address space or in a file.
struct Pages {
  std::size_t begin;
  std::size_t end;
};

Pages Common(Pages a, Pages b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// Notes that `pages` of a file are pinned, and sets `exists` for those that have been before.
void NotePinned(const std::string& file_name, Pages pages, std::span<unsigned char> exists) {
  const MachineFile file("pinned-" + file_name);
  std::vector<Pages> pins = file.Read<Pages>();
  for (const Pages& pin : pins) {
    const Pages both = Common(pin, pages);
    for (std::size_t page = both.begin; page < both.end; ++page) exists[page - pages.begin] = 1;
  }
  std::erase_if(pins, [&](Pages pin) { return pages.begin <= pin.begin && pin.end <= pages.end; });
  pins.push_back(pages);
  file.Write(pins);
}

// The same for each shared mapping among `pages` of the address space.
void NoteSharedMappings(Pages pages, std::span<unsigned char> exists) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.at(line.find(' ') + 4) != 's') continue;
    std::size_t begin = 0;
    std::size_t end = 0;
    std::size_t offset = 0;
    char dash = 0;
    std::string access;
    std::string device;
    std::string inode;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access >> offset >> device >>
        inode;
    const Pages part = Common({begin / kPage, end / kPage}, pages);
    if (part.begin >= part.end) continue;
    const std::size_t first = offset / kPage + (part.begin - begin / kPage);
    NotePinned(Cat(device, '-', inode), {first, first + (part.end - part.begin)},
               exists.subspan(part.begin - pages.begin));
  }
}

}  // namespace

bool IsReadOnly(const void* data) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (reinterpret_cast<std::uintptr_t>(data) < end) return line.at(line.find(' ') + 2) != 'w';
  }
  return false;
}

void ChargeForPinning(const void* data, std::size_t size) {
  if (size < kLeastTimedBytes || Slowdown() == 0) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const Pages pages{address / kPage, (address + size + kPage - 1) / kPage};
  std::vector<unsigned char> exists(pages.end - pages.begin);
  ::mincore(reinterpret_cast<void*>(pages.begin * kPage), exists.size() * kPage, exists.data());
  const auto missing = [](unsigned char state) { return (state & 1) == 0; };
  if (std::ranges::any_of(exists, missing)) NoteSharedMappings(pages, exists);
  const std::size_t made = std::min(size, std::ranges::count_if(exists, missing) * kPage);
  Charge(static_cast<double>(made) / TheCosts().first_pin_speed +
         static_cast<double>(size - made) / TheCosts().later_pin_speed);
}

}  // namespace commpool::sim
