// The work that a stream can be given: kernels, fills, copies and host functions.
#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/kernel.h"
#include "tests/sim/driver/settings.h"
#include "tests/sim/driver/streams.h"

namespace commpool::sim {
namespace {

using Views = std::span<std::byte* const>;

const void* Pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

Range RangeOf(const Operand& operand) {
  return {reinterpret_cast<CUdeviceptr>(operand.address), operand.size};
}

// The card that an address is mapped on, if it is not the host's.
std::optional<int> GpuHolding(const void* address) {
  const Mapping* mapping = FindMapping({reinterpret_cast<CUdeviceptr>(address), 1});
  return mapping != nullptr ? std::optional(mapping->allocation->gpu()) : std::nullopt;
}

// The view stays valid until the work has run: memory with queued work cannot be unmapped. With no
// `gpu` it is for a copy engine, which reaches every card.
std::byte* ViewOf(const Operand& operand, std::optional<int> gpu) {
  if (IsPinned(operand.address)) {
    Require(IsPinned(operand.address, RangeOf(operand).size), CUDA_ERROR_INVALID_VALUE,
            "the host memory begins in one pin, and ends outside it");
    // An assumption. The probe asks a real card.
    if (operand.written && IsPinnedToRead(operand.address)) throw Refusal{CUDA_ERROR_INVALID_VALUE};
    return static_cast<std::byte*>(const_cast<void*>(operand.address));
  }
  if (!gpu) gpu = GpuHolding(operand.address);
  const auto needed =
      operand.written ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
  return Access(gpu.value_or(0), RangeOf(operand), needed).data();
}

// What a copy moves. A fill counts as a copy onto itself.
struct Move {
  const void* to = nullptr;
  const void* from = nullptr;
  std::size_t size = 0;
};

Transfer TransferOf(const Move& move) {
  const std::optional<int> to = GpuHolding(move.to);
  const std::optional<int> from = GpuHolding(move.from);
  if (to && from) return {*from, to == from ? Route::kWithinGpu : Route::kBetweenGpus, move.size};
  if (to) return {*to, Route::kToGpu, move.size, !IsPinned(move.from)};
  if (from) return {*from, Route::kToHost, move.size, !IsPinned(move.to)};
  return {};
}

Marker Defer(CUstream stream, std::optional<int> gpu, std::vector<Operand> operands, Kernel body,
             Move move = {}) {
  if (IsHollow(move.size)) body = [](Views /*untouched*/) {};
  const auto kernel = std::make_shared<const Kernel>(std::move(body));
  return Submit(StreamOf(stream), [gpu, kernel, move, operands = std::move(operands)] {
    Work work;
    std::vector<std::byte*> views;
    for (const Operand& operand : operands) {
      views.push_back(ViewOf(operand, gpu));
      if (operand.size > 0) work.touches.push_back(RangeOf(operand));
    }
    work.transfer = TransferOf(move);
    work.run = [kernel, views = std::move(views)] {
      try {
        (*kernel)(views);
      } catch (const std::exception& error) {
        const std::string_view what = error.what();
        NoteViolation(Cat("a kernel failed: ", what.substr(0, what.find('\n'))));
      }
      return true;
    };
    return work;
  });
}

Marker Copy(const void* to, const void* from, std::size_t size, CUstream stream,
            std::optional<int> gpu) {
  return Defer(stream, gpu, {{to, size, true}, {from, size}},
               [size](Views views) { std::memmove(views[0], views[1], size); }, {to, from, size});
}

// A source that is not pinned is staged before the call returns.
Marker CopyIn(const void* to, const void* from, std::size_t size, CUstream stream) {
  if (IsPinned(from)) return Copy(to, from, size, stream, CurrentGpu());
  const auto* bytes = static_cast<const std::byte*>(from);
  return Defer(stream, CurrentGpu(), {{to, size, true}},
               [staged = std::vector(bytes, bytes + (IsHollow(size) ? 0 : size))](Views views) {
                 std::ranges::copy(staged, views[0]);
               },
               {to, from, size});
}

Marker CopyOut(void* to, const void* from, std::size_t size, CUstream stream) {
  if (IsPinned(to)) return Copy(to, from, size, stream, CurrentGpu());
  return Defer(stream, CurrentGpu(), {{from, size}},
               [to, size](Views views) { std::memcpy(to, views[0], size); }, {to, from, size});
}

}  // namespace

CUresult LaunchKernel(CUstream stream, std::vector<Operand> operands, Kernel kernel) {
  return static_cast<CUresult>(AsLaunch([&] {
    return EnterCuda("cuLaunchKernel", [&] {
      UseDevice();
      Defer(stream, StreamOf(stream).gpu, std::move(operands), std::move(kernel));
    });
  }));
}

extern "C" {

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return EnterCuda(__func__, [&] {
    const void* to = Pointer(dstDevice);
    Defer(hStream, CurrentGpu(), {{to, N, true}},
          [uc, N](Views views) { std::memset(views[0], uc, N); }, {to, to, N});
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount,
                           CUstream hStream) {
  return EnterCuda(__func__, [&] { CopyIn(Pointer(dstDevice), srcHost, ByteCount, hStream); });
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return EnterCuda(__func__, [&] { CopyOut(dstHost, Pointer(srcDevice), ByteCount, hStream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return EnterCuda(__func__, [&] {
    Copy(Pointer(dstDevice), Pointer(srcDevice), ByteCount, hStream, CurrentGpu());
  });
}

// It tells the kind of memory by its address, and waits for a copy to pageable memory.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  return EnterCuda(__func__, [&] {
    auto* const to = reinterpret_cast<void*>(dst);
    const auto pageable = [](CUdeviceptr address) {
      return !IsReserved(address) && !IsPinned(Pointer(address));
    };
    if (!pageable(dst) && !pageable(src)) {
      Copy(to, Pointer(src), ByteCount, hStream, std::nullopt);
    } else if (!pageable(dst)) {
      CopyIn(to, Pointer(src), ByteCount, hStream);
    } else {
      RequireNotCapturing(StreamOf(hStream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
      Finish(pageable(src) ? EndOf(StreamOf(hStream).queue)
                           : CopyOut(to, Pointer(src), ByteCount, hStream));
      if (pageable(src)) std::memmove(to, Pointer(src), ByteCount);
    }
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount) {
  return EnterCuda(__func__,
                   [&] { Finish(CopyIn(Pointer(dstDevice), srcHost, ByteCount, nullptr)); });
}

CUresult cuMemcpyDtoH(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
  return EnterCuda(__func__,
                   [&] { Finish(CopyOut(dstHost, Pointer(srcDevice), ByteCount, nullptr)); });
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return EnterCuda(__func__, [&] {
    Defer(hStream, std::nullopt, {}, [fn, userData](Views /*none*/) { fn(userData); });
  });
}

}  // extern "C"
}  // namespace commpool::sim
