// Replaces the CUDA kernel of every aten operator by its CPU kernel, queued on the current stream.
// The rest of torch is left as it is: its allocator, streams, events, autograd and NCCL back end.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "tests/sim/driver/poison.h"
#include "tests/sim/driver/settings.h"
#include "tests/sim/torch/call.h"

namespace commpool::sim {
namespace {

using torch::jit::Stack;
using Views = std::span<std::byte* const>;

// Queued work runs on whichever thread waits for it, whatever modes that thread is in.
struct NoModes {
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard unrecorded;
};

// What a call leaves: its results, with a stand-in for each new tensor, and the layouts of its CUDA
// arguments and then of those new tensors.
struct Outcome {
  Stack results;
  std::vector<Layout> layouts;
};

void Queue(const Call& call, Kernel kernel) {
  const CUresult result =
      LaunchKernel(c10::cuda::getCurrentCUDAStream().stream(), call.operands, std::move(kernel));
  TORCH_CHECK(result == CUDA_SUCCESS, "CUDA error ", result, " in ", call.op().schema().name());
}

// The argument that a result is, if it is one.
std::optional<std::size_t> Aliased(const c10::FunctionSchema& schema, std::size_t result) {
  const c10::AliasInfo* alias = schema.returns()[result].alias_info();
  for (std::size_t i = 0; alias != nullptr && i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* other = schema.arguments()[i].alias_info();
    if (other != nullptr && *other == *alias) return i;
  }
  return std::nullopt;
}

// Runs the call on zeros or, having waited for it, on a copy of the true data.
Outcome Rehearse(const Call& call, bool on_data) {
  std::vector<at::Tensor> hosts;
  hosts.reserve(call.layouts.size());
  for (const Layout& layout : call.layouts) hosts.push_back(layout.Over(nullptr));
  if (on_data) {
    Queue(call, [hosts, operands = call.operands](Views views) {
      for (std::size_t i = 0; i < views.size(); ++i) {
        std::copy_n(views[i], operands[i].size, static_cast<std::byte*>(hosts[i].data_ptr()));
      }
    });
    c10::cuda::getCurrentCUDAStream().synchronize();
  }
  Outcome outcome{call.Run(hosts, 0)};
  for (const at::Tensor& host : hosts) outcome.layouts.emplace_back(host);
  for (std::size_t i = 0; i < outcome.results.size(); ++i) {
    const bool is_new = !Aliased(call.op().schema(), i);
    outcome.results[i] = MapTensors(outcome.results[i], [&](const at::Tensor& result) {
      if (is_new) {
        outcome.layouts.emplace_back(result.is_non_overlapping_and_dense() ? result
                                                                           : result.contiguous());
      }
      return result.new_empty({0});
    });
  }
  return outcome;
}

// A bad call throws here, as it would on a GPU, and not later on the stream.
Outcome Foresee(const Call& call) {
  const c10::OperatorHandle& op = call.op();
  const bool plain_index = op.schema().name() == "aten::index" && !call.has_mask();
  if (op.hasTag(at::Tag::data_dependent_output) ||
      (op.hasTag(at::Tag::dynamic_output_shape) && !plain_index)) {
    return Rehearse(call, /*on_data=*/true);
  }
  static auto& known = *new std::unordered_map<std::string, Outcome>;
  static auto& mutex = *new std::mutex;
  std::string key = call.Key();
  std::unique_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  lock.unlock();
  Outcome outcome;
  try {
    outcome = Rehearse(call, /*on_data=*/false);
  } catch (const c10::Error&) {
    outcome = Rehearse(call, /*on_data=*/true);  // Zeros may be what it objects to.
  }
  lock.lock();
  if (known.size() > 50'000) known.clear();
  return known.emplace(std::move(key), std::move(outcome)).first->second;
}

// Advances the CUDA generator, and returns how the kernel finds its seed. In a graph that is in
// device memory, where each replay puts another.
std::function<std::uint64_t(Views)> DrawSeed(Call& call, const Stack& arguments) {
  if (!call.random()) return [](Views) { return 0; };
  const auto given = std::ranges::find_if(arguments, &c10::IValue::isGenerator);
  at::Generator generator =
      given != arguments.end() ? given->toGenerator() : at::cuda::detail::getDefaultCUDAGenerator();
  const std::lock_guard lock(generator.mutex());
  const at::PhiloxCudaState state =
      at::check_generator<at::CUDAGeneratorImpl>(generator)->philox_cuda_state(4);
  // The CPU's generator looks only at the low half.
  const auto mix = [](std::uint64_t seed, std::uint64_t offset) {
    return (seed * 0x9e3779b97f4a7c15 + offset) * 0x9e3779b97f4a7c15 >> 32;
  };
  if (!state.captured_) return [=](Views) { return mix(state.seed_.val, state.offset_.val); };
  call.operands.push_back({state.seed_.ptr, sizeof(std::uint64_t)});
  call.operands.push_back({state.offset_.ptr, sizeof(std::uint64_t)});
  return [=](Views views) {
    const auto word = [&](int i) { return *reinterpret_cast<std::uint64_t*>(views.last(2)[i]); };
    return mix(word(0), word(1) + state.offset_intragraph_);
  };
}

void RunOnHost(const Call& call, std::size_t inputs, Views views, std::uint64_t seed) {
  const NoModes no_modes;
  std::vector<at::Tensor> hosts;
  hosts.reserve(call.layouts.size());
  for (const Layout& layout : call.layouts) hosts.push_back(layout.Over(views[hosts.size()]));
  const Stack results = call.Run(hosts, seed);
  for (std::size_t i = 0, next = inputs; i < results.size(); ++i) {
    if (Aliased(call.op().schema(), i)) continue;
    MapTensors(results[i], [&](const at::Tensor& result) {
      TORCH_CHECK(result.sizes() == hosts.at(next).sizes(), call.op().schema().name(),
                  " gave another shape than it did before");
      return hosts[next++].copy_(result);
    });
  }
}

// Queues a hollow fill in place of a large fill or copy, if the simulation is hollow.
bool FillsHollow(const c10::FunctionSchema& schema, const Stack& arguments) {
  const std::string& name = schema.name();
  if (name != "aten::fill_" && name != "aten::zero_" && name != "aten::copy_") return false;
  const at::Tensor& to = arguments[0].toTensor();
  const std::size_t size = std::min(to.nbytes(), Layout(to).bytes());
  if (!to.is_cuda() || !IsHollow(size)) return false;
  const c10::cuda::CUDAGuard guard(to.device());
  C10_CUDA_CHECK(cudaMemsetAsync(to.data_ptr(), 0, size, c10::cuda::getCurrentCUDAStream()));
  return true;
}

void Route(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  if (FillsHollow(schema, arguments)) return stack->push_back(arguments[0]);
  const NoModes no_modes;
  std::vector<at::Tensor> on_gpu;
  const auto call = std::make_shared<Call>(op, arguments, on_gpu);
  at::globalContext().lazyInitDevice(at::kCUDA);
  const bool named = call->device() && call->device()->has_index();
  const c10::cuda::CUDAGuard guard(named ? call->device()->index() : c10::cuda::current_device());

  const Outcome outcome = Foresee(*call);
  const auto operand = [](const at::Tensor& tensor, const Layout& layout) {
    return Operand{layout.bytes() > 0 ? tensor.const_data_ptr() : nullptr, layout.bytes(), true};
  };
  for (std::size_t i = 0; i < on_gpu.size(); ++i) {
    if (outcome.layouts[i].sizes() == on_gpu[i].sizes()) continue;
    call->layouts[i] = Layout(on_gpu[i].resize_(outcome.layouts[i].sizes()));
    call->operands[i] = operand(on_gpu[i], call->layouts[i]);
  }
  for (std::size_t i = 0; i < outcome.results.size(); ++i) {
    if (const std::optional<std::size_t> argument = Aliased(schema, i)) {
      stack->push_back(arguments[*argument]);
      continue;
    }
    stack->push_back(MapTensors(outcome.results[i], [&](const at::Tensor& /*stand_in*/) {
      at::Tensor result = outcome.layouts[call->layouts.size()].EmptyOn(guard.current_device());
      call->operands.push_back(operand(result, call->layouts.emplace_back(result)));
      return result;
    }));
  }
  const auto seed = DrawSeed(*call, arguments);
  Queue(*call, [call, seed, inputs = on_gpu.size()](Views views) {
    RunOnHost(*call, inputs, views, seed(views));
  });
}

// A copy that is a memcpy, or that involves the host, is torch's own code. That also
// chooses where to cast: on the CPU, unless the copy is non-blocking.
void RouteCopy(const c10::OperatorHandle& op, Stack* stack) {
  at::Tensor to = torch::jit::peek(*stack, 0, 3).toTensor();
  const at::Tensor from = torch::jit::peek(*stack, 1, 3).toTensor();
  const bool plain = to.scalar_type() == from.scalar_type() && to.sizes() == from.sizes() &&
                     to.is_contiguous() && from.is_contiguous() && to.is_conj() == from.is_conj() &&
                     to.is_neg() == from.is_neg();
  const bool non_blocking = stack->back().toBool();
  if (plain || !to.is_cuda() || !from.is_cuda()) {
    at::native::copy_(to, from, non_blocking);
  } else if (to.device() == from.device()) {
    return Route(op, stack);
  } else {
    const at::Tensor dense = from.expand_as(to).to(to.scalar_type()).resolve_conj().contiguous();
    to.copy_(to.is_contiguous() ? dense : dense.to(to.device()), non_blocking);
  }
  torch::jit::drop(*stack, 2);
}

// These make or view tensors, or ask about them, and launch nothing.
bool NeedsNoKernel(std::string_view name) {
  static const std::set<std::string_view> kNames = {"_efficientzerotensor",
                                                    "_fused_sdp_choice",
                                                    "_local_scalar_dense",
                                                    "_nested_view_from_buffer",
                                                    "_pin_memory",
                                                    "_reshape_alias",
                                                    "as_strided",
                                                    "empty",
                                                    "empty_strided",
                                                    "is_pinned",
                                                    "is_set_to",
                                                    "record_stream",
                                                    "resize_",
                                                    "set_",
                                                    "unfold",
                                                    "view",
                                                    "view_as_complex",
                                                    "view_as_real"};
  return kNames.contains(name);
}

}  // namespace

// Both are called by simulated_gpu.py.
extern "C" {

void commpool_sim_route_operators() {
  // torch would warn that a kernel is replaced.
  struct Deaf : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } deaf;
  const c10::WarningUtils::WarningHandlerGuard unheard(&deaf);
  const auto library_for = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__,
                              __LINE__);
  };
  static const auto& libraries = *new std::map<std::string, torch::Library*>{
      {"aten", library_for("aten")}, {"fsdp", library_for("fsdp")}};
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full);
    const auto library = libraries.find(std::string(full.getNamespace().value_or("")));
    if (!op || library == libraries.end()) continue;
    const std::string name = full.name.substr(library->first.size() + 2);
    // A convolution would choose a back end by its device, and not every one has a CPU kernel.
    const bool has_kernel = op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
                            (name == "convolution" && full.overload_name.empty());
    if (!has_kernel || NeedsNoKernel(name) || name == "copy_") continue;
    library->second->impl(c10::toString(full).c_str(),
                          torch::CppFunction::makeFromBoxedFunction<&Route>());
  }
  libraries.at("aten")->impl("copy_", torch::CppFunction::makeFromBoxedFunction<&RouteCopy>());
}

// REQUIRES: torch has initialised CUDA. A private pool is left alone: a graph goes on using its
// blocks after they are freed.
void commpool_sim_poison_freed_blocks() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
    using Entry = std::remove_cvref_t<decltype(entry)>;
    if (entry.mempool_ != c10::MempoolId_t()) return;
    auto* const stream = static_cast<CUstream>(entry.stream_);
    if (entry.action_ == Entry::ALLOC) {
      NoteAllocated(entry.device_, stream, entry.addr_, entry.size_);
    } else if (entry.action_ == Entry::FREE_COMPLETED) {
      NoteFreed(entry.device_, stream, entry.addr_, entry.size_);
    }
  });
}

}  // extern "C"
}  // namespace commpool::sim
