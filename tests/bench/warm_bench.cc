// Gets shared host memory and writes to it: from a warm slab, and from a new memfd.
#include <sys/mman.h>

#include <cstring>

#include "common/bytes.h"
#include "common/posix.h"
#include "commpool/commpool.hpp"
#include "tests/bench/bench.h"

namespace commpool::bench {
namespace {

constexpr char kMark = 0x5a;

using Write = void (*)(char* data, Bytes size);

void WriteEachPage(char* data, Bytes size) {
  const Bytes page = ::sysconf(_SC_PAGESIZE);
  for (Bytes offset = 0; offset < size; offset += page) data[offset] = kMark;
}

void WriteEachByte(char* data, Bytes size) { std::memset(data, kMark, size); }

double FromWarmSlab(Group& group, Bytes size, Write write) {
  Buffer buffer;
  const double seconds = SecondsOf([&] {
    buffer = group.Acquire(size);
    char* data = static_cast<char*>(buffer.data());
    Require(*data == kMark, "the slab was not kept warm");
    write(data, size);
  });
  buffer.Release();
  group.Trim();
  Require(group.stats().slabs == 0, "trim did not give the slab back");
  return seconds;
}

double FromNewMemfd(Bytes size, Write write, int map_flags) {
  Fd fd;
  void* data = nullptr;
  const double seconds = SecondsOf([&] {
    fd = Fd(CheckErrno(::memfd_create("bench", 0), "cannot create a memfd"));
    CheckErrno(::ftruncate(fd.get(), static_cast<off_t>(size)), "cannot size a memfd");
    data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | map_flags, fd.get(), 0);
    Require(data != MAP_FAILED, "cannot map a memfd");
    write(static_cast<char*>(data), size);
  });
  ::munmap(data, size);
  return seconds;
}

void Run(const Arguments& arguments) {
  Group group = Session::Connect(arguments[0]).OpenGroup({.name = "bench"});
  const Bytes size = std::stoull(arguments[1]);
  WriteEachPage(static_cast<char*>(group.Acquire(size).data()), size);
  group.Trim();

  AddTimed("warm_pages", [&] { return FromWarmSlab(group, size, WriteEachPage); });
  AddTimed("warm_bytes", [&] { return FromWarmSlab(group, size, WriteEachByte); });
  AddTimed("new_pages", [&] { return FromNewMemfd(size, WriteEachPage, 0); });
  AddTimed("new_bytes", [&] { return FromNewMemfd(size, WriteEachByte, 0); });
  AddTimed("populated_pages", [&] { return FromNewMemfd(size, WriteEachPage, MAP_POPULATE); });
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace commpool::bench

int main(int argc, char** argv) {
  return commpool::bench::Main(argc, argv, {"DIR", "BYTES"}, commpool::bench::Run);
}
