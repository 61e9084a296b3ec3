// The probe's questions about memory that crosses processes.
#include <sys/resource.h>
#include <sys/stat.h>

#include <array>

#include "tests/gpu/probe_tools.h"
#include "tests/support/wait.h"

namespace commpool::probe {
namespace {

void Card() {
  std::array<char, 256> name{};
  int version = 0;
  std::size_t bytes = 0;
  PROBE_MUST(cuDeviceGetName, name.data(), name.size(), 0);
  PROBE_MUST(cuDriverGetVersion, &version);
  PROBE_MUST(cuDeviceTotalMem, &bytes, 0);
  Record("machine", "card", name.data());
  Record("machine", "cards", testing::GpuCount());
  Record("machine", "CUDA", Cat(version / 1000, '.', version % 1000 / 10));
  Record("sizes", "the card", bytes);
  Answer("granularity", FindGpu(0).granularity);

  // All that commpool or the simulated driver reads.
  const auto note = [](const char* attribute_name, CUdevice_attribute attribute) {
    int value = 0;
    PROBE_TRY(cuDeviceGetAttribute, &value, attribute, 0);
    Record("attributes", attribute_name, value);
  };
#define NOTE(name) note(#name, CU_DEVICE_ATTRIBUTE_##name)
  NOTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  NOTE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
  NOTE(HANDLE_TYPE_FABRIC_SUPPORTED);
  NOTE(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  NOTE(MULTICAST_SUPPORTED);
  NOTE(COMPUTE_CAPABILITY_MAJOR);
  NOTE(MULTIPROCESSOR_COUNT);
  NOTE(READ_ONLY_HOST_REGISTER_SUPPORTED);
  NOTE(ASYNC_ENGINE_COUNT);
  NOTE(HOST_NUMA_ID);
#undef NOTE
}

// P: what the daemon does. It has no context, and lives until it is killed.
void Creator() {
  const Handle handle = Create();
  const Fd fd = TryExport(handle);
  Rely(static_cast<bool>(fd), "exporting new memory");
  PROBE_MUST(cuMemRelease, handle);
  Parent().Send("created", fd);
  Parent().Receive();
}

// What NCCL does to a registered buffer: it retains the handle behind an address, and exports it.
Fd FillAndExport(Handle handle) {
  std::byte* data = Map(handle);
  Fill(data, kPattern);
  Handle retained = 0;
  PROBE_MUST(cuMemRetainAllocationHandle, &retained, data);
  return TryExport(retained);
}

// What NCCL does in place of that on multi-node NVLink.
bool ExportsToFabric(Handle handle) {
  CUmemFabricHandle exported{};
  return PROBE_TRY(cuMemExportToShareableHandle, &exported, handle, CU_MEM_HANDLE_TYPE_FABRIC, 0);
}

// Q: a trainer. First on the memory that it is sent, then, as the control, on its own.
void Reexporter() {
  UseContext();
  const Handle imported = Import(Parent().Receive().fd);
  Answer("an imported handle can be exported", !!TryExport(imported));
  Answer("imported memory has a fabric handle", ExportsToFabric(imported));
  Answer("a process's own memory has a fabric handle", ExportsToFabric(Create()));
  Parent().Send("imported", FillAndExport(imported));
  Parent().Send("control", FillAndExport(Create()));
  Parent().Receive();
}

// R: a peer. It fails unless the memory that it is sent holds the pattern.
void Reader() {
  UseContext();
  Rely(Holds(Map(Import(Parent().Receive().fd)), kPattern), "the pattern being there");
}

bool PeerSeesPattern(const Fd& fd) {
  Child reader("reader");
  reader.line().Send("read", fd);
  return reader.Succeeds();
}

void Reexport() {
  const Child creator("creator");
  const Child trainer("reexporter");
  const Fd created = creator.line().Receive().fd;
  trainer.line().Send("import", created);
  const Fd again = trainer.line().Receive().fd;
  const Fd control = trainer.line().Receive().fd;
  Answer("mapped, imported memory can be exported again", !!again);
  // commpool takes a successful export at its word.
  Rely(!again || PeerSeesPattern(again), "memory that was exported again being the same");
  Rely(control && PeerSeesPattern(control), "exporting memory that the trainer created");

  struct stat first{};
  struct stat second{};
  ::fstat(created.get(), &first);
  ::fstat(control.get(), &second);
  Answer("exported fds share an inode", first.st_ino == second.st_ino);
  Answer("fstat gives an exported fd a size", first.st_size > 0);
}

void NoContext() {
  const std::int64_t start = SettledBytes();
  const Handle handle = Create();
  const Fd fd = TryExport(handle);
  PROBE_MUST(cuMemRelease, handle);
  const std::int64_t holding = UsedBytes();
  unsigned flags = 0;
  int active = 1;
  Logged(testing::MoreCuda().cuDevicePrimaryCtxGetState(0, &flags, &active),
         "cuDevicePrimaryCtxGetState");
  Rely(fd && active == 0, "creating and exporting without a context");
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  Record("sizes", "the card's memory for a slab of 256 MiB, with no context", holding - start);
  Record("sizes", "resident host memory of a process with no context", usage.ru_maxrss << 10);
  UseContext();
  Record("sizes", "a context", UsedBytes() - holding);
}

// The daemon checks a deposit's device with no context, and `doctor` maps with none. The creator
// sees only the last GPU, so with several the two processes number it differently.
void Recognize() {
  const Gpu last = FindGpu(testing::GpuCount() - 1);
  const Child creator("creator", {{"CUDA_VISIBLE_DEVICES", last.uuid}});
  const Handle handle = Import(creator.line().Receive().fd);
  CUmemAllocationProp properties{};
  PROBE_MUST(cuMemGetAllocationPropertiesFromHandle, &properties, handle);
  Rely(properties.location.id == last.device, "the importer's own number for the device");

  const CUdeviceptr address = Reserve();
  Handle retained = 0;
  PROBE_MUST(cuMemMap, address, kSize, 0, handle, 0);
  PROBE_MUST(cuMemRetainAllocationHandle, &retained, reinterpret_cast<void*>(address));
}

// Fills new memory, hands it over, and lives until it is killed.
void Writer() {
  UseContext();
  Parent().Send("written", FillAndExport(Create()));
  Parent().Receive();
}

void Orphan() {
  Child writer("writer");
  Fd fd = writer.line().Receive().fd;
  writer.Kill();
  Rely(PeerSeesPattern(fd), "an fd alone keeping memory");

  const std::int64_t without = SettledBytes() - static_cast<std::int64_t>(kSize);
  Record("times", "from the last close until the memory is free", SecondsOf([&] {
           fd = Fd();
           Rely(testing::WaitUntil([&] { return UsedBytes() <= without; }, testing::Seconds(5)),
                "the last close freeing the memory");
         }));
}

void Zeroed() {
  UseContext();
  constexpr int kRounds = 8;
  int zeroed = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Handle handle = Create();
    std::byte* data = Map(handle);
    zeroed += Holds(data, 0) ? 1 : 0;
    Fill(data, kPattern);
    Unmap(data);
    PROBE_MUST(cuMemRelease, handle);
  }
  Answer("new memory reads as zero, after other memory was filled and freed", zeroed == kRounds);
}

// A refused write may poison the context, so nothing follows it.
void ReadOnly() {
  const Child writer("writer");
  UseContext();
  const std::byte* data =
      Map(Import(writer.line().Receive().fd), kSize, CU_MEM_ACCESS_FLAGS_PROT_READ);
  Answer("a read-only mapping can be read", Holds(data, kPattern));
  const bool wrote = PROBE_TRY(cuMemsetD8Async, testing::Address(data), 0, 4096, nullptr) &&
                     PROBE_TRY(cuStreamSynchronize, nullptr);
  Answer("a read-only mapping refuses a write", !wrote);
}

// The library's own calls, in its order: it lets go of the handle before anyone retains it.
void AsTheLibraryDoes() {
  const testing::DeviceMapping mapping(UseContext().gpu(), kSize);
  Fill(mapping.data(), kPattern);
  Rely(PeerSeesPattern(GpuAllocation::Retain(mapping.data()).Export()),
       "retaining and exporting memory whose handle was released");
}

}  // namespace

Roles MemoryRoles() {
  return {{"card", Card},
          {"library", AsTheLibraryDoes},
          {"reexport", Reexport},
          {"no-context", NoContext},
          {"recognize", Recognize},
          {"orphan", Orphan},
          {"zeroed", Zeroed},
          {"read-only", ReadOnly, Kind::kMistake},
          {"creator", Creator, Kind::kHelper},
          {"reexporter", Reexporter, Kind::kHelper},
          {"reader", Reader, Kind::kHelper},
          {"writer", Writer, Kind::kHelper}};
}

}  // namespace commpool::probe
