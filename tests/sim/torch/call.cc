#include "tests/sim/torch/call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

namespace commpool::sim {
namespace {

// The size of `tensors` if it is not among them.
std::size_t IndexOf(const at::Tensor& tensor, const std::vector<at::Tensor>& tensors) {
  const auto same = [&](const at::Tensor& other) { return other.is_same(tensor); };
  return std::ranges::find_if(tensors, same) - tensors.begin();
}

}  // namespace

c10::IValue MapTensors(const c10::IValue& value,
                       const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(MapTensors(element, replace));
  return list;
}

Layout::Layout(const at::Tensor& tensor)
    : sizes_(tensor.sizes().vec()),
      strides_(tensor.strides().vec()),
      type_(tensor.scalar_type()),
      conjugate_(tensor.is_conj()),
      negative_(tensor.is_neg()),
      bytes_(at::detail::computeStorageNbytes(sizes_, strides_, tensor.element_size())) {}

at::Tensor Layout::Over(void* data) const {
  const at::TensorOptions options(type_);
  at::Tensor tensor;
  if (data != nullptr) {
    tensor = at::from_blob(data, sizes_, strides_, options);
  } else {
    // Resizable, as an operator's `out` must be. calloc touches no page of a large block.
    void* zeros = std::calloc(bytes_ + 1, 1);
    tensor = at::detail::empty_strided_cpu({0}, {1}, type_);
    tensor.storage().set_data_ptr_noswap({zeros, zeros, &std::free, at::kCPU});
    tensor.storage().set_nbytes(bytes_);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_);
  }
  tensor._set_conj(conjugate_);
  tensor._set_neg(negative_);
  return tensor;
}

at::Tensor Layout::EmptyOn(c10::Device gpu) const {
  return at::detail::empty_strided_cuda(sizes_, strides_, type_, gpu);
}

void Layout::AppendTo(std::ostream& key) const {
  key << static_cast<char>(type_) << static_cast<char>(sizes_.size());
  for (const std::vector<std::int64_t>* numbers : {&sizes_, &strides_}) {
    key << std::string_view(reinterpret_cast<const char*>(numbers->data()),
                            numbers->size() * sizeof(std::int64_t));
  }
}

Call::Call(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
           std::vector<at::Tensor>& on_gpu)
    : op_(op) {
  for (const c10::Argument& formal : op.schema().arguments()) {
    const c10::IValue& actual = arguments[arguments_.size()];
    const bool written = formal.alias_info() != nullptr && formal.alias_info()->isWrite();
    if (formal.name() == "generator") {
      generator_ = arguments_.size();
      arguments_.emplace_back();
    } else if (actual.isDevice()) {
      if (!device_) device_ = actual.toDevice();
      arguments_.emplace_back(c10::Device(at::kCPU));
    } else {
      arguments_.push_back(MapTensors(
          actual, [&](const at::Tensor& tensor) { return StandIn(tensor, written, on_gpu); }));
    }
  }
}

at::Tensor Call::StandIn(const at::Tensor& tensor, bool written, std::vector<at::Tensor>& on_gpu) {
  has_mask_ |= tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte;
  const std::string& name = op_.schema().name();
  // CUDA kernels take numbers and indices from the host, and read them at once.
  const bool may_be_on_host = tensor.dim() == 0 || tensor.numel() == 0 || name == "aten::index" ||
                              name.find("index_put") != std::string::npos;
  TORCH_CHECK(
      tensor.is_cuda() ? on_gpu.empty() || on_gpu[0].device() == tensor.device() : may_be_on_host,
      "Expected all tensors to be on the same device, in ", name);
  if (!tensor.is_cuda()) {
    at::Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }
  device_ = tensor.device();
  const std::size_t index = IndexOf(tensor, on_gpu);
  if (index == on_gpu.size()) {
    on_gpu.push_back(tensor);
    const std::size_t bytes = layouts.emplace_back(tensor).bytes();
    operands.push_back({bytes > 0 ? tensor.const_data_ptr() : nullptr, bytes});
    stand_ins_.emplace_back(at::detail::empty_strided_cpu({0}, {1}, at::kByte));
  }
  operands[index].written |= written;
  return stand_ins_[index];
}

std::string Call::Key() const {
  std::ostringstream key;
  key << op_.operator_name() << c10::get_default_dtype() << std::hexfloat;
  for (const c10::IValue& argument : arguments_) AppendTo(key, argument);
  return key.str();
}

// An outcome lists the distinct tensors, so it matters which arguments are one tensor. It also
// matters where one is left out, as in x[:, i].
void Call::AppendTo(std::ostream& key, const c10::IValue& argument) const {
  if (argument.isTensorList() || argument.isOptionalTensorList()) {
    for (const c10::IValue& element : argument.toListRef()) AppendTo(key, element);
  } else if (!argument.isTensor()) {
    key << argument;
  } else if (const at::Tensor& tensor = argument.toTensor(); tensor.defined()) {
    const std::size_t index = IndexOf(tensor, stand_ins_);
    key << index << (tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 'n' : 't');
    (index < stand_ins_.size() ? layouts[index] : Layout(tensor)).AppendTo(key);
  }
  key << ',';
}

torch::jit::Stack Call::Run(const std::vector<at::Tensor>& hosts, std::uint64_t seed) const {
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments_) {
    stack.push_back(MapTensors(argument, [&](const at::Tensor& tensor) {
      const std::size_t index = IndexOf(tensor, stand_ins_);
      return index < stand_ins_.size() ? hosts[index] : tensor;
    }));
  }
  if (generator_) stack[*generator_] = at::detail::createCPUGenerator(seed);
  op_.callBoxed(stack);
  return stack;
}

}  // namespace commpool::sim
