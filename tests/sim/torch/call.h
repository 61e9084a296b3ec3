// A call of an aten operator on CUDA tensors, in a form that the operator's CPU kernel can run
// later.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "tests/sim/driver/kernel.h"

namespace commpool::sim {

// Replaces each tensor in a value, or in a list.
c10::IValue MapTensors(const c10::IValue& value,
                       const std::function<at::Tensor(const at::Tensor&)>& replace);

// Where a tensor's elements lie, from its first.
class Layout {
 public:
  explicit Layout(const at::Tensor& tensor);

  at::IntArrayRef sizes() const { return sizes_; }
  std::size_t bytes() const { return bytes_; }

  // A CPU tensor over `data`, or over zeros of its own if that is null.
  at::Tensor Over(void* data) const;
  at::Tensor EmptyOn(c10::Device gpu) const;

  void AppendTo(std::ostream& key) const;

 private:
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;
  at::ScalarType type_;
  bool conjugate_;
  bool negative_;
  std::size_t bytes_ = 0;
};

// It holds the layouts of the CUDA tensors and not the tensors, so it keeps no memory alive.
class Call {
 public:
  // Fills `on_gpu` with the distinct CUDA tensors among `arguments`.
  Call(const c10::OperatorHandle& op, const torch::jit::Stack& arguments,
       std::vector<at::Tensor>& on_gpu);

  const c10::OperatorHandle& op() const { return op_; }
  // The one that its arguments name, if any does.
  std::optional<c10::Device> device() const { return device_; }
  bool random() const { return generator_.has_value(); }
  bool has_mask() const { return has_mask_; }

  // Equal for calls whose results have equal layouts, unless those depend on the data.
  std::string Key() const;

  // Runs the CPU kernel, with `hosts` in place of the CUDA tensors. Returns its results.
  torch::jit::Stack Run(const std::vector<at::Tensor>& hosts, std::uint64_t seed) const;

  // Of the CUDA tensors. The caller adds those of the results.
  std::vector<Layout> layouts;
  std::vector<Operand> operands;

 private:
  at::Tensor StandIn(const at::Tensor& tensor, bool written, std::vector<at::Tensor>& on_gpu);
  void AppendTo(std::ostream& key, const c10::IValue& argument) const;

  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  std::vector<at::Tensor> stand_ins_;     // In `arguments_`, one for each CUDA tensor.
  std::optional<std::size_t> generator_;  // Which argument that is.
  std::optional<c10::Device> device_;
  bool has_mask_ = false;
};

}  // namespace commpool::sim
