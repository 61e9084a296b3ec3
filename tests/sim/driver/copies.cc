// The work that a stream can be given: kernels, fills, copies and host functions.
#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/host_link.h"
#include "tests/sim/driver/kernel.h"
#include "tests/sim/driver/streams.h"

namespace commpool::sim {
namespace {

using Views = std::span<std::byte* const>;

const void* Pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

Range RangeOf(const Operand& operand) {
  return {reinterpret_cast<CUdeviceptr>(operand.address), operand.size};
}

// The view stays valid until the work has run: memory with queued work cannot be unmapped. With no
// `gpu` it is for a copy engine, which reaches every card.
std::byte* ViewOf(const Operand& operand, std::optional<int> gpu) {
  if (IsPinned(operand.address)) return static_cast<std::byte*>(const_cast<void*>(operand.address));
  const Range range = RangeOf(operand);
  if (const Mapping* first = FindMapping({range.address, 1}); !gpu && first != nullptr) {
    gpu = first->allocation->gpu();
  }
  const auto needed =
      operand.written ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
  return Access(gpu.value_or(0), range, needed).data();
}

// A copy between a card and the host.
struct Crossing {
  Direction direction;
  std::size_t size;
  bool pinned;
};

Marker Defer(CUstream stream, std::optional<int> gpu, std::vector<Operand> operands, Kernel body,
             std::optional<Crossing> crossing = std::nullopt) {
  const auto kernel = std::make_shared<const Kernel>(std::move(body));
  const int card = StreamOf(stream).gpu;
  return Submit(StreamOf(stream), [gpu, card, kernel, crossing, operands = std::move(operands)] {
    Work work;
    std::vector<std::byte*> views;
    for (const Operand& operand : operands) {
      views.push_back(ViewOf(operand, gpu));
      if (operand.size > 0) work.touches.push_back(RangeOf(operand));
    }
    std::chrono::steady_clock::time_point end;
    if (crossing) {
      end = BookCopy(card, crossing->direction, crossing->size, crossing->pinned);
      if (!crossing->pinned) Counter("staged_bytes") += static_cast<std::int64_t>(crossing->size);
    }
    work.run = [kernel, end, views = std::move(views), begun = false]() mutable {
      try {
        if (!std::exchange(begun, true)) (*kernel)(views);
      } catch (const std::exception& error) {
        const std::string_view what = error.what();
        NoteViolation(Cat("a kernel failed: ", what.substr(0, what.find('\n'))));
      }
      return std::chrono::steady_clock::now() >= end;
    };
    return work;
  });
}

Marker Copy(const void* to, const void* from, std::size_t size, CUstream stream,
            std::optional<int> gpu) {
  std::optional<Crossing> crossing;
  if (IsPinned(to) != IsPinned(from)) {
    crossing = {IsPinned(to) ? Direction::kToHost : Direction::kToGpu, size, /*pinned=*/true};
  }
  return Defer(
      stream, gpu, {{to, size, true}, {from, size}},
      [size](Views views) { std::memmove(views[0], views[1], size); }, crossing);
}

// A source that is not pinned is staged before the call returns.
Marker CopyIn(const void* to, const void* from, std::size_t size, CUstream stream) {
  if (IsPinned(from)) return Copy(to, from, size, stream, CurrentGpu());
  const auto* bytes = static_cast<const std::byte*>(from);
  return Defer(
      stream, CurrentGpu(), {{to, size, true}},
      [staged = std::vector(bytes, bytes + size)](Views views) {
        std::ranges::copy(staged, views[0]);
      },
      Crossing{Direction::kToGpu, size, /*pinned=*/false});
}

Marker CopyOut(void* to, const void* from, std::size_t size, CUstream stream) {
  if (IsPinned(to)) return Copy(to, from, size, stream, CurrentGpu());
  return Defer(
      stream, CurrentGpu(), {{from, size}},
      [to, size](Views views) { std::memcpy(to, views[0], size); },
      Crossing{Direction::kToHost, size, /*pinned=*/false});
}

}  // namespace

CUresult LaunchKernel(CUstream stream, std::vector<Operand> operands, Kernel kernel) {
  return EnterCuda("cuLaunchKernel", [&] {
    UseDevice();
    Defer(stream, StreamOf(stream).gpu, std::move(operands), std::move(kernel));
  });
}

extern "C" {

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return EnterCuda(__func__, [&] {
    Defer(hStream, CurrentGpu(), {{Pointer(dstDevice), N, true}},
          [uc, N](Views views) { std::memset(views[0], uc, N); });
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
