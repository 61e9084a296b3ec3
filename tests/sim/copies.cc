// The work that a stream can be given: fills, copies and host functions.
#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/sim/core.h"
#include "tests/sim/streams.h"

namespace commpool::sim {
namespace {

// The spans stay valid until the work has run: memory with queued work cannot be unmapped.
std::span<std::byte> Readable(Range range) {
  return Access(CurrentGpu(), range, CU_MEM_ACCESS_FLAGS_PROT_READ);
}

std::span<std::byte> Writable(Range range) {
  return Access(CurrentGpu(), range, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

Marker Defer(CUstream stream, std::vector<Range> touches, std::function<void()> action) {
  const auto run = [action = std::move(action)] {
    action();
    return true;
  };
  return Submit(StreamOf(stream), {.run = run, .touches = std::move(touches)});
}

// As with pageable memory, the source is staged before the call returns.
Marker CopyIn(Range to, const void* from, CUstream stream) {
  const auto* bytes = static_cast<const std::byte*>(from);
  return Defer(stream, {to}, [target = Writable(to), staged = std::vector(bytes, bytes + to.size)] {
    std::ranges::copy(staged, target.begin());
  });
}

Marker CopyOut(void* to, Range from, CUstream stream) {
  return Defer(stream, {from},
               [to, source = Readable(from)] { std::memcpy(to, source.data(), source.size()); });
}

}  // namespace

extern "C" {

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return EnterCuda(__func__, [&] {
    const Range to{dstDevice, N};
    Defer(hStream, {to},
          [target = Writable(to), uc] { std::memset(target.data(), uc, target.size()); });
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount,
                           CUstream hStream) {
  return EnterCuda(__func__, [&] { CopyIn({dstDevice, ByteCount}, srcHost, hStream); });
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return EnterCuda(__func__, [&] { CopyOut(dstHost, {srcDevice, ByteCount}, hStream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  return EnterCuda(__func__, [&] {
    const Range to{dstDevice, ByteCount};
    const Range from{srcDevice, ByteCount};
    Defer(hStream, {to, from}, [target = Writable(to), source = Readable(from)] {
      std::memmove(target.data(), source.data(), source.size());
    });
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount) {
  return EnterCuda(__func__, [&] { Finish(CopyIn({dstDevice, ByteCount}, srcHost, nullptr)); });
}

CUresult cuMemcpyDtoH(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount) {
  return EnterCuda(__func__, [&] { Finish(CopyOut(dstHost, {srcDevice, ByteCount}, nullptr)); });
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return EnterCuda(__func__, [&] { Defer(hStream, {}, [fn, userData] { fn(userData); }); });
}

}  // extern "C"
}  // namespace commpool::sim
