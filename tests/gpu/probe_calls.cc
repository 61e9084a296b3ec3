// The result codes of calls that are wrong or doubtful, which the simulated driver has to match.
#include <fcntl.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "tests/gpu/probe_tools.h"

namespace commpool::probe {
namespace {

using testing::Address;
using testing::MoreCuda;

constexpr std::size_t kPiece = 2 << 20;

// Braces run the calls in the order in which they are written.
using Results = std::vector<CUresult>;

std::string NamesOf(const Results& results) {
  std::string names;
  for (const CUresult result : results) names += (names.empty() ? "" : ", ") + NameOf(result);
  return names;
}

// One of everything that the calls below need, made before any of them.
struct Things {
  testing::Stream stream{UseContext()};
  Handle unmapped = Create(2 * kPiece);
  CUdeviceptr reserved = Reserve(4 * kPiece);
  CUdeviceptr mapped = Address(Map(Create(2 * kPiece), 2 * kPiece));
  std::byte* host = MapOnHost(NewMemfd(2 * kPiece), 2 * kPiece);
  std::byte* pinned = NewPinned(kPiece);
  CUdeviceptr allocated = 0;
  CUevent event = nullptr;

  Things() {
    PROBE_MUST(cuMemAlloc, &allocated, kPiece);
    PROBE_MUST(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    PROBE_MUST(cuEventRecord, event, stream.get());
    stream.Synchronize();
  }

  CUresult MapAt(CUdeviceptr address, std::size_t size = 2 * kPiece, std::size_t offset = 0) const {
    return Cuda().cuMemMap(address, size, offset, unmapped, 0);
  }
  CUresult Write(CUdeviceptr address, std::size_t size = kPiece) const {
    return Cuda().cuMemsetD8Async(address, kPattern, size, stream.get());
  }
  CUresult CopyOut(void* to, std::size_t size = kPiece) const {
    return Cuda().cuMemcpyDtoHAsync(to, mapped, size, stream.get());
  }
  CUresult Wait() const { return Cuda().cuStreamSynchronize(stream.get()); }
};

CUresult TryCreate(std::size_t size, bool fabric = false) {
  const CUmemAllocationProp properties = Properties(fabric);
  Handle handle = 0;
  return Cuda().cuMemCreate(&handle, size, &properties, 0);
}

Role Sequence(const std::string& name, const std::function<Results(Things&)>& calls) {
  const auto run = [=] {
    Things things;
    Answer(name, NamesOf(calls(things)));
  };
  return {name, run, Kind::kMistake};
}

// The call's result and then the capture's, in each mode, on the capturing thread and on another.
Role InCaptures(const std::string& call_name, const std::function<CUresult(Things&)>& call) {
  const std::string name = call_name + " during a capture";
  const auto once = [call](CUstreamCaptureMode mode, bool on_another_thread) {
    Things things;
    const testing::Stream captured(UseContext());
    CheckCuda(MoreCuda().cuStreamBeginCapture(captured.get(), mode), "cuStreamBeginCapture");
    CUresult result{};
    if (on_another_thread) {
      std::thread([&] {
        const testing::Context::Scope scope(UseContext());
        result = call(things);
      }).join();
    } else {
      result = call(things);
    }
    CUgraph graph = nullptr;
    return NamesOf({result, MoreCuda().cuStreamEndCapture(captured.get(), &graph)});
  };
  const auto run = [=] {
    nlohmann::json answers;
    for (const auto& [mode, word] : {std::pair(CU_STREAM_CAPTURE_MODE_GLOBAL, "global"),
                                     {CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "thread-local"},
                                     {CU_STREAM_CAPTURE_MODE_RELAXED, "relaxed"}}) {
      answers[word] = once(mode, /*on_another_thread=*/false);
      answers[Cat(word, ", by another thread")] = once(mode, /*on_another_thread=*/true);
    }
    Answer(name, answers);
  };
  return {name, run, Kind::kMistake};
}

std::int64_t PrivateBytes() {
  std::ifstream status("/proc/self/status");
  std::int64_t kib = 0;
  for (std::string word; status >> word && word != "RssAnon:";) {
  }
  status >> kib;
  return kib << 10;
}

// As a reader of a version would: through an fd that cannot write, and with a copy to the card.
Results PinToRead(const char* mapping, int protection, int sharing, unsigned flags) {
  constexpr std::size_t kVersion = 32 * kPiece;
  const Fd slab = NewMemfd(kVersion);
  std::memset(MapOnHost(slab, kVersion), kPattern, kVersion);
  const Fd read_only(::open(Cat("/proc/self/fd/", slab.get()).c_str(), O_RDONLY | O_CLOEXEC));
  std::byte* host = MapOnHost(read_only, kVersion, protection, sharing);
  std::byte* device = Map(Create(kPiece), kPiece);
  const std::int64_t before = PrivateBytes();
  const CUresult result = Pin(host, kVersion, flags);
  if (result != CUDA_SUCCESS) return {result};
  Record("sizes", Cat("private memory that pinning 64 MiB of ", mapping, " adds"),
         PrivateBytes() - before);
  PROBE_MUST(cuMemcpyHtoDAsync, Address(device), host, kPiece, nullptr);
  Rely(Holds(device, kPattern), "a copy from memory that is pinned for reading");
  return {result};
}

Roles WithDeviceMemory() {
  return {
      Sequence("create with a fabric handle",
               [](Things&) { return Results{TryCreate(kPiece, /*fabric=*/true)}; }),
      Sequence("create half a granule", [](Things&) { return Results{TryCreate(kPiece / 2)}; }),
      Sequence("create 1 TiB", [](Things&) { return Results{TryCreate(std::size_t{1} << 40)}; }),
      Sequence("map a part of an allocation",
               [](Things& t) { return Results{t.MapAt(t.reserved, kPiece)}; }),
      Sequence("map at an offset",
               [](Things& t) { return Results{t.MapAt(t.reserved, kPiece, kPiece)}; }),
      Sequence("map over a mapping", [](Things& t) { return Results{t.MapAt(t.mapped)}; }),
      Sequence("unmap a part of a mapping",
               [](Things& t) { return Results{Cuda().cuMemUnmap(t.mapped, kPiece)}; }),
      Sequence("unmap what is not mapped",
               [](Things& t) { return Results{Cuda().cuMemUnmap(t.reserved, kPiece)}; }),
      Sequence("set access to a part of a mapping",
               [](Things& t) {
                 return Results{Cuda().cuMemSetAccess(t.mapped, kPiece, &kReadWrite, 1)};
               }),
      Sequence("free addresses that are mapped",
               [](Things& t) { return Results{Cuda().cuMemAddressFree(t.mapped, 2 * kPiece)}; }),
      Sequence(
          "map, write with no access set, wait",
          [](Things& t) { return Results{t.MapAt(t.reserved), t.Write(t.reserved), t.Wait()}; }),
      Sequence("write past a mapping, wait",
               [](Things& t) { return Results{t.Write(t.mapped, 3 * kPiece), t.Wait()}; }),
      Sequence("retain what cuMemAlloc gave",
               [](Things& t) {
                 Handle handle = 0;
                 return Results{Cuda().cuMemRetainAllocationHandle(
                     &handle, reinterpret_cast<void*>(t.allocated))};
               }),
      Sequence("take a CUDA IPC handle of mapped memory, and of what cuMemAlloc gave",
               [](Things& t) {
                 const auto get =
                     FindSymbol<decltype(&cuIpcGetMemHandle)>(Cuda().library, "cuIpcGetMemHandle");
                 CUipcMemHandle handle{};
                 return Results{get(&handle, t.mapped), get(&handle, t.allocated)};
               }),
      Sequence("import an fd of host memory", [](Things&) {
        Handle handle = 0;
        const Fd fd = NewMemfd(kPiece);
        return Results{Cuda().cuMemImportFromShareableHandle(
            &handle, reinterpret_cast<void*>(static_cast<std::intptr_t>(fd.get())),
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)};
      })};
}

Roles WithHostMemory() {
  return {
      Sequence("pin what is pinned", [](Things& t) { return Results{Pin(t.pinned, kPiece)}; }),
      Sequence("unpin what is not pinned",
               [](Things& t) { return Results{Cuda().cuMemHostUnregister(t.host)}; }),
      Sequence("pin two halves, copy to both at once, wait",
               [](Things& t) {
                 return Results{Pin(t.host, kPiece), Pin(t.host + kPiece, kPiece),
                                t.CopyOut(t.host, 2 * kPiece), t.Wait()};
               }),
      Sequence("copy, unpin with that in flight, wait",
               [](Things& t) {
                 return Results{t.CopyOut(t.pinned), Cuda().cuMemHostUnregister(t.pinned),
                                t.Wait()};
               }),
      Sequence("pin a read-only shared mapping",
               [](Things&) { return PinToRead("a read-only mapping", PROT_READ, MAP_SHARED, 0); }),
      Sequence("pin a read-only shared mapping for reading",
               [](Things&) {
                 return PinToRead("a read-only mapping", PROT_READ, MAP_SHARED,
                                  CU_MEMHOSTREGISTER_READ_ONLY);
               }),
      Sequence("copy into what is pinned for reading, wait",
               [](Things& t) {
                 Pin(t.host, kPiece, CU_MEMHOSTREGISTER_READ_ONLY);
                 return Results{t.CopyOut(t.host), t.Wait()};
               }),
      Sequence("pin a private mapping for reading",
               [](Things&) {
                 return PinToRead("a private mapping", PROT_READ | PROT_WRITE, MAP_PRIVATE,
                                  CU_MEMHOSTREGISTER_READ_ONLY);
               }),
      // That is when a suspend comes.
      Sequence("on a full card: pin 256 MiB, make a stream, copy, wait", [](Things& t) {
        std::byte* host = MapOnHost(NewMemfd());
        FillCard(/*spare=*/0);
        CUstream stream = nullptr;
        return Results{Pin(host), Cuda().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING),
                       t.CopyOut(host), t.Wait()};
      })};
}

Roles DuringCaptures() {
  return {
      InCaptures("cuMemCreate", [](Things&) { return TryCreate(kPiece); }),
      InCaptures("cuMemRelease", [](Things& t) { return Cuda().cuMemRelease(t.unmapped); }),
      InCaptures("cuMemMap", [](Things& t) { return t.MapAt(t.reserved); }),
      InCaptures("cuMemUnmap", [](Things& t) { return Cuda().cuMemUnmap(t.mapped, 2 * kPiece); }),
      InCaptures(
          "cuMemSetAccess",
          [](Things& t) { return Cuda().cuMemSetAccess(t.mapped, 2 * kPiece, &kReadWrite, 1); }),
      InCaptures("cuMemAlloc", [](Things& t) { return Cuda().cuMemAlloc(&t.allocated, kPiece); }),
      InCaptures("cuMemFree", [](Things& t) { return Cuda().cuMemFree(t.allocated); }),
      InCaptures("cuMemHostRegister", [](Things& t) { return Pin(t.host, kPiece); }),
      InCaptures("cuMemHostUnregister",
                 [](Things& t) { return Cuda().cuMemHostUnregister(t.pinned); }),
      InCaptures("cuCtxSynchronize", [](Things&) { return Cuda().cuCtxSynchronize(); }),
      InCaptures("cuStreamSynchronize", [](Things& t) { return t.Wait(); }),
      InCaptures("cuStreamQuery", [](Things& t) { return Cuda().cuStreamQuery(t.stream.get()); }),
      InCaptures("cuEventSynchronize",
                 [](Things& t) { return Cuda().cuEventSynchronize(t.event); }),
      InCaptures("cuEventQuery", [](Things& t) { return Cuda().cuEventQuery(t.event); })};
}

}  // namespace

Roles CallRoles() {
  Roles all;
  for (const Roles& some : {WithDeviceMemory(), WithHostMemory(), DuringCaptures()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

}  // namespace commpool::probe
