// The probe's questions about memory that crosses processes.
#include <sys/resource.h>
#include <sys/stat.h>

#include <array>
#include <chrono>

#include "tests/gpu/probe_tools.h"
#include "tests/sim/control.h"
#include "tests/support/wait.h"

namespace commpool::probe {
namespace {

constexpr std::int64_t kSizeMiB = kSize >> 20;

const char* YesOrNo(bool yes) { return yes ? "yes" : "no"; }

void Card() {
  std::array<char, 256> name{};
  int version = 0;
  std::size_t bytes = 0;
  PROBE_MUST(cuDeviceGetName, name.data(), name.size(), 0);
  PROBE_MUST(cuDriverGetVersion, &version);
  PROBE_MUST(cuDeviceTotalMem, &bytes, 0);
  Finding("driver: ", sim::Present() ? "simulated" : "real", ", CUDA ", version / 1000, '.',
          version % 1000 / 10);
  Finding("card: ", testing::GpuCount(), " x ", name.data(), ", ", bytes >> 20,
          " MiB, granularity ", FindGpu(0).granularity >> 10, " KiB");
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
  Finding("an imported handle itself can be exported: ", YesOrNo(!!TryExport(imported)));
  Finding("a fabric handle can be had for imported memory: ", YesOrNo(ExportsToFabric(imported)),
          "; for the trainer's own: ", YesOrNo(ExportsToFabric(Create())));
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
  Finding("exporting imported memory again: ", again ? "allowed" : "refused");
  // commpool takes a successful export at its word.
  Rely(!again || PeerSeesPattern(again), "memory that was exported again being the same");
  Rely(control && PeerSeesPattern(control), "exporting memory that the trainer created");
  Finding("control: a peer sees memory that the trainer created and exported");

  struct stat first{};
  struct stat second{};
  ::fstat(created.get(), &first);
  ::fstat(control.get(), &second);
  Finding("exported fds share an inode: ", YesOrNo(first.st_ino == second.st_ino),
          "; fstat gives a size of ", first.st_size);
}

void NoContext() {
  const std::int64_t start = UsedMiB();
  const Handle handle = Create();
  const Fd fd = TryExport(handle);
  PROBE_MUST(cuMemRelease, handle);
  const std::int64_t holding = UsedMiB();
  unsigned flags = 0;
  int active = 1;
  Logged(testing::MoreCuda().cuDevicePrimaryCtxGetState(0, &flags, &active),
         "cuDevicePrimaryCtxGetState");
  Rely(fd && active == 0, "creating and exporting without a context");
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  Finding("with no context, an exported slab of ", kSizeMiB, " MiB takes ", holding - start,
          " MiB of the card, in a process of ", usage.ru_maxrss >> 10, " MiB resident");
  UseContext();
  Finding("a context takes ", UsedMiB() - holding, " MiB more");
}

// The daemon checks a deposit's device with no context, and `doctor` maps with none. The creator
// sees only the last GPU, so with several the two processes number it differently.
void Recognize() {
  const Gpu last = FindGpu(testing::GpuCount() - 1);
  const Child creator("creator", {{"CUDA_VISIBLE_DEVICES", last.uuid}});
  const Handle handle = Import(creator.line().Receive().fd);
  CUmemAllocationProp properties{};
  PROBE_MUST(cuMemGetAllocationPropertiesFromHandle, &properties, handle);
  Finding("with no context, memory that its creator had on device 0 is imported on device ",
          properties.location.id, ", and should be on ", last.device);
  Rely(properties.location.id == last.device, "the importer's own number for the device");

  CUdeviceptr address = 0;
  Handle retained = 0;
  PROBE_MUST(cuMemAddressReserve, &address, kSize, last.granularity, 0, 0);
  PROBE_MUST(cuMemMap, address, kSize, 0, handle, 0);
  PROBE_MUST(cuMemRetainAllocationHandle, &retained, reinterpret_cast<void*>(address));
  Finding("with no context, imported memory can be mapped");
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
  Finding("an fd alone keeps memory and its data after the creator is killed");

  // The dead processes' contexts must be gone first, or their bytes would be taken for the slab's.
  std::int64_t held = UsedMiB();
  const auto changed = [&] {
    const std::int64_t before = std::exchange(held, UsedMiB());
    return held != before;
  };
  for (int i = 0; i < 10 && testing::WaitUntil(changed, testing::Seconds(0.3));) ++i;
  const auto start = std::chrono::steady_clock::now();
  fd = Fd();
  if (testing::WaitUntil([&] { return UsedMiB() <= held - kSizeMiB; }, testing::Seconds(5))) {
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    Finding("the memory is seen free ", took.count(), " ms after the last close");
  } else {
    Finding("the memory is not seen free 5 s after the last close");
  }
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
  Finding("new memory read as zero ", zeroed, " times of ", kRounds, ", after filling and freeing");
}

// A refused write may poison the context, so nothing follows it.
void ReadOnly() {
  const Child writer("writer");
  UseContext();
  const std::byte* data = Map(Import(writer.line().Receive().fd), CU_MEM_ACCESS_FLAGS_PROT_READ);
  Finding("a read-only mapping can be read: ", YesOrNo(Holds(data, kPattern)));
  const bool wrote = PROBE_TRY(cuMemsetD8Async, testing::Address(data), 0, 4096, nullptr) &&
                     PROBE_TRY(cuStreamSynchronize, nullptr);
  Finding("a read-only mapping refuses a write: ", YesOrNo(!wrote));
}

}  // namespace

Roles MemoryRoles() {
  return {{"card", Card},       {"reexport", Reexport},     {"no-context", NoContext},
          {"orphan", Orphan},   {"zeroed", Zeroed},         {"read-only", ReadOnly},
          {"creator", Creator}, {"reexporter", Reexporter}, {"reader", Reader},
          {"writer", Writer},   {"recognize", Recognize}};
}

}  // namespace commpool::probe
