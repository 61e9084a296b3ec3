// Puts the gate in front of each function of the driver that submits work or looks at a pointer,
// and has room made for a call that finds the card full.
//
// There are three ways to such a function: dlsym, cuGetProcAddress, and linking against it. The
// CUDA runtime, cuBLAS, cuDNN, NCCL and Triton all use one of them.
#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "client/turns/ballast.h"
#include "client/turns/base.h"
#include "client/turns/job.h"

namespace commpool::turns {
namespace {

// Each of these functions takes at most 12 integers and pointers, and returns a CUresult. To pass
// on more words than the caller gave does no harm.
using Word = std::uintptr_t;
#define COMMPOOL_PARAMETERS \
  Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l
#define COMMPOOL_ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l
using Function = int (*)(COMMPOOL_PARAMETERS);
using Words = std::array<Word, 12>;

constexpr int kOutOfMemory = 2;
constexpr int kDeinitialized = 4;
constexpr int kSymbolNotFound = 500;
constexpr int kCaptureInvalidated = 901;
constexpr int kCaptureUnjoined = 904;

// kSetUp and kContext take memory for the driver's own use. They pass a closed gate, since a
// library may call them as it loads, with the loader's lock.
enum class Kind { kOther, kWork, kBeginCapture, kEndCapture, kSetUp, kContext, kLookUp };

constexpr Kind KindOf(std::string_view name) {
  if (!name.starts_with("cu") || name.starts_with("cuMemAllocHost")) return Kind::kOther;
  if (name.starts_with("cuGetProcAddress")) return Kind::kLookUp;
  if (name.starts_with("cuStreamBeginCapture")) return Kind::kBeginCapture;
  if (name.starts_with("cuStreamEndCapture")) return Kind::kEndCapture;
  if (name.starts_with("cuDevicePrimaryCtxRetain")) return Kind::kContext;
  for (const std::string_view prefix :
       {"cuStreamCreate", "cuEventCreate", "cuModuleLoad", "cuModuleGetFunction", "cuLibraryLoad",
        "cuLibraryGet", "cuKernelGetFunction", "cuFuncLoad", "cuCtxSetLimit"}) {
    if (name.starts_with(prefix)) return Kind::kSetUp;
  }
  for (const std::string_view prefix :
       {"cuMemAlloc", "cuMemCreate", "cuLaunch", "cuGraphLaunch", "cuGraphUpload",
        "cuGraphInstantiate", "cuGraphExecUpdate", "cuMemcpy", "cuMemset", "cuStreamWaitValue",
        "cuStreamWriteValue", "cuStreamBatchMemOp", "cuPointerGetAttribute", "cuMemGetAddressRange",
        "cuMemRetainAllocationHandle", "cuMemGetHandleForAddressRange", "cuMemBatchDecompress",
        "cuTensorMapReplaceAddress", "cuTensorMapEncodeTiled"}) {
    if (name.starts_with(prefix)) return Kind::kWork;
  }
  return Kind::kOther;
}

void* Wrap(Kind kind, void* real);

int CallInsideGate(Kind kind, const auto& call) {
  const Gate::Pass pass;
  if (!pass) return kDeinitialized;
  Gate& gate = Gate::Get();
  if (kind == Kind::kBeginCapture) PollFor(kForEver, [&] { return gate.drains == 0; });
  const int result = call();
  if (kind == Kind::kBeginCapture && result == 0) ++gate.captures;
  if (kind == Kind::kEndCapture &&
      (result == 0 || result == kCaptureInvalidated || result == kCaptureUnjoined)) {
    --gate.captures;
  }
  return result;
}

int Forward(Kind kind, void* real, const Words& words) {
  if (real == nullptr) return kSymbolNotFound;
  const auto call = [&] { return std::apply(reinterpret_cast<Function>(real), words); };
  const bool gated =
      kind == Kind::kWork || kind == Kind::kBeginCapture || kind == Kind::kEndCapture;
  int result = gated ? CallInsideGate(kind, call) : call();
  if (kind == Kind::kLookUp && result == 0) {
    void** found = reinterpret_cast<void**>(words[1]);
    *found = Wrap(KindOf(reinterpret_cast<const char*>(words[0])), *found);
  }
  if (result != kOutOfMemory) return result;

  const auto attempt = [&] { return (result = call()) != kOutOfMemory; };
  if (kind == Kind::kContext) {
    Job::Get().RetryWithBallast(static_cast<int>(words[1]), attempt);
  } else if (int device = 0; (kind == Kind::kWork || kind == Kind::kSetUp) &&
                             CallDriver("cuCtxGetDevice", &device) == 0) {
    Job::Get().RetryInTurn(device, attempt);
  }
  return result;
}

// Each kind has slots of its own. A slot stands for one function of the driver, for ever.
template <Kind kKind, std::size_t kCount>
class Slots {
 public:
  static void* For(void* real) {
    static constexpr auto kFunctions =
        []<std::size_t... kIndex>(std::index_sequence<kIndex...> /*all*/) {
          return std::array<Function, kCount>{&Call<kIndex>...};
        }(std::make_index_sequence<kCount>());
    for (std::size_t slot = 0; slot < kCount; ++slot) {
      void* had = nullptr;
      if (targets[slot].compare_exchange_strong(had, real) || had == real)
        return reinterpret_cast<void*>(kFunctions[slot]);
    }
    Refuse("it uses more than ", kCount, " functions of the driver that commpool has to watch");
  }

 private:
  template <std::size_t kSlot>
  static int Call(COMMPOOL_PARAMETERS) {
    return Forward(kKind, targets[kSlot], {COMMPOOL_ARGUMENTS});
  }

  static inline constinit std::array<std::atomic<void*>, kCount> targets{};
};

void* Wrap(Kind kind, void* real) {
  if (real == nullptr) return nullptr;
  if (kind == Kind::kOther || IsIn("libcommpool_turns", real)) return real;
  if (kind == Kind::kWork) return Slots<Kind::kWork, 512>::For(real);
  if (kind == Kind::kSetUp) return Slots<Kind::kSetUp, 64>::For(real);
  if (kind == Kind::kContext) return Slots<Kind::kContext, 8>::For(real);
  if (kind == Kind::kLookUp) return Slots<Kind::kLookUp, 8>::For(real);
  return kind == Kind::kBeginCapture ? Slots<Kind::kBeginCapture, 16>::For(real)
                                     : Slots<Kind::kEndCapture, 16>::For(real);
}

using Dlsym = void* (*)(void*, const char*) noexcept;  // Or a call of it could not be a jump.

[[gnu::noinline]] Dlsym RealDlsym() {
  static constinit std::atomic<void*> real = nullptr;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"}) {
    if (real == nullptr) real = ::dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<Dlsym>(real.load());
}

// libcommpool's cuMemCreate. The fourth number of the properties is the device.
int CreateChunk(void* handle, std::size_t size, const int* properties, std::uint64_t flags) {
  static const auto real =
      reinterpret_cast<decltype(&CreateChunk)>(LoadedSymbol("libcuda.so.1", "cuMemCreate"));
  const int result = real(handle, size, properties, flags);
  refused_on = result == kOutOfMemory ? std::optional(properties[3]) : std::nullopt;
  return result;
}

[[gnu::noinline]] bool IsWatched(const char* name) { return KindOf(name) != Kind::kOther; }

// libcommpool copies the job's memory while the gate is closed, so it gets the driver itself. But
// it may be the first to need a context.
[[gnu::noinline]] void* WatchedSymbol(void* library, const char* name, const void* caller) {
  const bool exempt = IsIn("libcommpool.so", caller) && KindOf(name) != Kind::kContext;
  if (exempt && std::strcmp(name, "cuMemCreate") == 0) return reinterpret_cast<void*>(&CreateChunk);
  void* found = library == RTLD_NEXT ? nullptr : RealSymbol(library, name);
  if (library == RTLD_NEXT || (found != nullptr && IsIn("libcommpool_turns", found)))
    found = LoadedSymbol("libcuda.so.1", name);
  return exempt ? found : Wrap(KindOf(name), found);
}

int ForwardLinked(std::atomic<void*>& real, Kind kind, const char* name, const Words& words) {
  if (real == nullptr) real = LoadedSymbol("libcuda.so.1", name);
  return Forward(kind, real, words);
}

}  // namespace

void* RealSymbol(void* library, const char* name) { return RealDlsym()(library, name); }

// NOLINTBEGIN(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name)
extern "C" void* dlsym(void* library, const char* name) noexcept {
  if (IsWatched(name)) return WatchedSymbol(library, name, __builtin_return_address(0));
  return RealDlsym()(library, name);
}

#define COMMPOOL_EXPORT(name)                                       \
  extern "C" int name(COMMPOOL_PARAMETERS) {                        \
    static constinit std::atomic<void*> real = nullptr;             \
    constexpr Kind kKind = KindOf(#name);                           \
    return ForwardLinked(real, kKind, #name, {COMMPOOL_ARGUMENTS}); \
  }
// With the variant for a default stream of each thread.
#define COMMPOOL_QUEUED(name) COMMPOOL_EXPORT(name) COMMPOOL_EXPORT(name##_ptsz)
#define COMMPOOL_BLOCKING(name) COMMPOOL_EXPORT(name) COMMPOOL_EXPORT(name##_ptds)
// NOLINTEND(bugprone-macro-parentheses,readability-inconsistent-declaration-parameter-name)

COMMPOOL_EXPORT(cuGetProcAddress)
COMMPOOL_EXPORT(cuGetProcAddress_v2)
COMMPOOL_EXPORT(cuDevicePrimaryCtxRetain)
COMMPOOL_EXPORT(cuStreamCreate)
COMMPOOL_EXPORT(cuStreamCreateWithPriority)
COMMPOOL_EXPORT(cuModuleLoad)
COMMPOOL_EXPORT(cuModuleLoadData)
COMMPOOL_EXPORT(cuModuleLoadDataEx)
COMMPOOL_EXPORT(cuModuleGetFunction)
COMMPOOL_EXPORT(cuMemAlloc_v2)
COMMPOOL_EXPORT(cuMemCreate)
COMMPOOL_EXPORT(cuPointerGetAttribute)
COMMPOOL_EXPORT(cuPointerGetAttributes)
COMMPOOL_EXPORT(cuMemGetAddressRange_v2)
COMMPOOL_EXPORT(cuTensorMapEncodeTiled)
COMMPOOL_QUEUED(cuLaunchKernel)
COMMPOOL_QUEUED(cuLaunchKernelEx)
COMMPOOL_QUEUED(cuLaunchCooperativeKernel)
COMMPOOL_QUEUED(cuLaunchHostFunc)
COMMPOOL_QUEUED(cuGraphLaunch)
COMMPOOL_QUEUED(cuStreamBeginCapture_v2)
COMMPOOL_QUEUED(cuStreamBeginCaptureToGraph)
COMMPOOL_QUEUED(cuStreamEndCapture)
COMMPOOL_QUEUED(cuStreamWaitValue32_v2)
COMMPOOL_QUEUED(cuStreamWaitValue64_v2)
COMMPOOL_QUEUED(cuStreamWriteValue32_v2)
COMMPOOL_QUEUED(cuStreamWriteValue64_v2)
COMMPOOL_QUEUED(cuStreamBatchMemOp_v2)
COMMPOOL_QUEUED(cuMemcpyAsync)
COMMPOOL_QUEUED(cuMemcpyPeerAsync)
COMMPOOL_QUEUED(cuMemcpy3DPeerAsync)
COMMPOOL_QUEUED(cuMemcpyHtoDAsync_v2)
COMMPOOL_QUEUED(cuMemcpyDtoHAsync_v2)
COMMPOOL_QUEUED(cuMemcpyDtoDAsync_v2)
COMMPOOL_QUEUED(cuMemcpy2DAsync_v2)
COMMPOOL_QUEUED(cuMemcpy3DAsync_v2)
COMMPOOL_QUEUED(cuMemcpyBatchAsync_v2)
COMMPOOL_QUEUED(cuMemcpy3DBatchAsync_v2)
COMMPOOL_QUEUED(cuMemsetD8Async)
COMMPOOL_QUEUED(cuMemsetD16Async)
COMMPOOL_QUEUED(cuMemsetD32Async)
COMMPOOL_QUEUED(cuMemsetD2D8Async)
COMMPOOL_QUEUED(cuMemsetD2D16Async)
COMMPOOL_QUEUED(cuMemsetD2D32Async)
COMMPOOL_BLOCKING(cuMemcpy)
COMMPOOL_BLOCKING(cuMemcpyPeer)
COMMPOOL_BLOCKING(cuMemcpy3DPeer)
COMMPOOL_BLOCKING(cuMemcpyHtoD_v2)
COMMPOOL_BLOCKING(cuMemcpyDtoH_v2)
COMMPOOL_BLOCKING(cuMemcpyDtoD_v2)
COMMPOOL_BLOCKING(cuMemcpy2D_v2)
COMMPOOL_BLOCKING(cuMemcpy2DUnaligned_v2)
COMMPOOL_BLOCKING(cuMemcpy3D_v2)
COMMPOOL_BLOCKING(cuMemsetD8_v2)
COMMPOOL_BLOCKING(cuMemsetD16_v2)
COMMPOOL_BLOCKING(cuMemsetD32_v2)
COMMPOOL_BLOCKING(cuMemsetD2D8_v2)
COMMPOOL_BLOCKING(cuMemsetD2D16_v2)
COMMPOOL_BLOCKING(cuMemsetD2D32_v2)

}  // namespace commpool::turns
