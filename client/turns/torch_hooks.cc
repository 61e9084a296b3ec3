// The calls of the CUDA runtime that torch's allocator makes, and the calls from Python.
#include "client/turns/job.h"

namespace commpool::turns {
namespace {

constexpr int kNoMemory = 2;
constexpr int kNotSupported = 801;

// RTLD_NEXT does not see a runtime that Python loaded for itself.
void* RuntimeSymbol(const char* name) {
  void* found = RealSymbol(RTLD_NEXT, name);
  for (const char* library : {"libcudart.so.13", "libcudart.so.12", "libcudart.so.11.0"}) {
    if (found == nullptr) found = LoadedSymbol(library, name);
  }
  if (found == nullptr) Refuse("cannot find ", name, " in a CUDA runtime of release 11 to 13");
  return found;
}

template <typename... Arguments>
int CallRuntime(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(RuntimeSymbol(name))(arguments...);
}

}  // namespace

extern "C" {

// Other libraries do not ask again after a refusal, and may export what they allocate.
int cudaMalloc(void** pointer, std::size_t size) {
  int device = 0;
  if (size > 0 && IsIn("libc10_cuda", __builtin_return_address(0)) &&
      CallRuntime("cudaGetDevice", &device) == 0) {
    const Job::Outcome outcome = Job::Get().Allocate(device, size, pointer);
    if (outcome == Job::Outcome::kOutOfMemory) return kNoMemory;
    // The real one also makes the device's context current on this thread.
    if (outcome == Job::Outcome::kAllocated) return CallRuntime("cudaSetDevice", device);
  }
  return CallRuntime("cudaMalloc", pointer, size);
}

int cudaFree(void* pointer) {
  const OwnCalls own;
  Job* job = Job::IfAny();
  return job != nullptr && job->memory.Free(pointer) ? 0 : CallRuntime("cudaFree", pointer);
}

// A job that sizes itself by what is free must not count the jobs that would make way for it. The
// tenth is for the contexts and whatever else nobody has leased.
int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const int error = CallRuntime("cudaMemGetInfo", free, total);
  int device = 0;
  if (error != 0 || free == nullptr || total == nullptr ||
      CallRuntime("cudaGetDevice", &device) != 0)
    return error;
  const Bytes usable = *total - *total / 10;
  *free = usable - std::min(usable, Job::IfAny() ? Job::Get().memory.SizeOn(device) : 0);
  return 0;
}

int cudaIpcGetMemHandle(void* handle, void* pointer) {
  if (Job* job = Job::IfAny(); job != nullptr && job->memory.Contains(pointer)) {
    Say("a job that takes turns cannot share a GPU tensor through CUDA IPC, since the other "
        "process "
        "would not pause with it. Send tensor.cpu(), or run it without --turns.");
    return kNotSupported;
  }
  return CallRuntime("cudaIpcGetMemHandle", handle, pointer);
}

// For _commpool_auto/turns.py. See Script.

void commpool_turns_join() { Job::Get(); }

std::int64_t commpool_turns_await_change(std::int64_t seen) {
  return Job::Get().script.AwaitChange(seen);
}

void commpool_turns_answer(std::int64_t question, const commpool_span* dead, std::size_t count) {
  Job::Get().script.Answer(question, {dead, dead + count});
}

int commpool_turns_reach(int point) {
  Job* job = Job::IfAny();
  if (job == nullptr || Gate::Get().captures > 0) return 0;
  return job->script.Reach(static_cast<Script::Point>(point)) ? 1 : 0;
}

int commpool_turns_knock() { return Gate::Get().Knock() || Gate::Get().abandoned() ? 1 : 0; }

}  // extern "C"
}  // namespace commpool::turns
