// Buffers as DLPack capsules with a shape and a type, from which torch makes a tensor in one step.
#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#include "client/python/native/forward.h"

namespace commpool::python {
namespace {

struct Shape {
  std::array<std::int64_t, 64> lengths;  // As many as torch allows.
  std::size_t count = 0;
};

// The live GPU tensors' buffers, by address. Guarded by the GIL, and never destroyed.
std::unordered_map<void*, commpool_buffer*>& GpuTensors() {
  static auto* const tensors = new std::unordered_map<void*, commpool_buffer*>;
  return *tensors;
}

bool CurrentStream(PyObject* getter, void*& stream) {
  const Ref number(PyObject_CallNoArgs(getter));
  return number && ToPointer(number.get(), &stream) != 0;
}

// Runs when a GPU tensor's storage dies. Only Python can tell which stream is current then, and
// FSDP2 counts on the memory's next user waiting for that one.
struct GpuRelease {
  void operator()(commpool_buffer* buffer) const {
    if (Finalizing()) return;
    Locked([&] {
      std::array<PyObject*, 3> unwinding{};
      PyErr_Fetch(unwinding.data(), &unwinding[1], &unwinding[2]);
      GpuTensors().erase(commpool_buffer_data(buffer));
      if (void* stream = nullptr; CurrentStream(stream_getter, stream)) {
        Unlocked([&] { commpool_buffer_release(buffer, stream); });
      } else {
        PyErr_WriteUnraisable(stream_getter);  // The buffer is kept: its reuse cannot be ordered.
      }
      Py_DECREF(stream_getter);
      PyErr_Restore(unwinding[0], unwinding[1], unwinding[2]);
    });
  }

  PyObject* stream_getter;
};

// Takes the arguments of torch.empty: lengths, or one sequence of them.
bool ParseShape(PyObject* arguments, Shape& shape) {
  const bool nested =
      PyTuple_Size(arguments) == 1 && PySequence_Check(PyTuple_GetItem(arguments, 0));
  const Ref lengths(nested ? PySequence_Tuple(PyTuple_GetItem(arguments, 0))
                           : Py_NewRef(arguments));
  const Py_ssize_t count = lengths ? PyTuple_Size(lengths.get()) : -1;
  if (count < 0) return false;
  shape.count = count;
  if (shape.count > shape.lengths.size()) {
    Raise(COMMPOOL_INVALID_ARGUMENT, "a tensor has at most 64 dimensions");
    return false;
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    int overflow = 0;
    shape.lengths[i] = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(lengths.get(), i), &overflow);
    if (shape.lengths[i] >= 0) continue;
    if (PyErr_Occurred() == nullptr) {
      Raise(COMMPOOL_INVALID_ARGUMENT,
            "a length in the shape is negative or too large for 64 bits");
    }
    return false;
  }
  return true;
}

DataType Unpack(unsigned long packed) {
  return std::bit_cast<DataType>(static_cast<std::uint32_t>(packed));
}

// Returns False if no tensor of ours begins at `data`.
template <commpool_status (*function)(commpool_buffer*, void*)>
PyObject* OnGpuTensor(void* data, void* stream) {
  const auto found = GpuTensors().find(data);
  if (found == GpuTensors().end()) Py_RETURN_FALSE;
  commpool_buffer* buffer = found->second;
  if (!Call([&] { return function(buffer, stream); })) return nullptr;
  Py_RETURN_TRUE;
}

// Arguments: the shape, the packed type, the stream getter, and the timeout. `acquire` and
// `release_on_host` are the library's calls.
PyObject* NewTensor(PyObject* const* args, Device device, auto acquire, auto release_on_host) {
  Shape shape;
  if (!ParseShape(args[0], shape)) return nullptr;
  const std::span lengths(shape.lengths.data(), shape.count);
  if (std::ranges::find(lengths, 0) != lengths.end()) Py_RETURN_NONE;
  const DataType type = Unpack(PyLong_AsUnsignedLong(args[1]));
  const double timeout = PyFloat_AsDouble(args[3]);
  if (PyErr_Occurred() != nullptr) return nullptr;
  std::uint64_t size = (type.bits * type.lanes + 7) / 8;
  for (const std::int64_t length : lengths) {
    if (__builtin_mul_overflow(size, length, &size)) {
      return Raise(COMMPOOL_INVALID_ARGUMENT, "the tensor's size is too large for 64 bits");
    }
  }

  const bool gpu = device.type == Device::kCuda;
  void* stream = nullptr;
  commpool_buffer* buffer = nullptr;
  if ((gpu && !CurrentStream(args[2], stream)) ||
      !Call([&] { return acquire(size, stream, timeout, &buffer); })) {
    return nullptr;
  }
  void* data = commpool_buffer_data(buffer);
  std::shared_ptr<commpool_buffer> owner;
  if (gpu) {
    owner.reset(buffer, GpuRelease{Py_NewRef(args[2])});
    GpuTensors()[data] = buffer;
  } else {
    owner.reset(buffer, release_on_host);
  }
  return ExportDlpack(std::move(owner), data, device, type, lengths, /*versioned=*/false);
}

// A release may give a chunk back to the daemon.
PyObject* ExportRegionTensor(commpool_region* region, const char* device, PyObject* shape,
                             PyObject* type, PyObject* stream_getter, PyObject* timeout) {
  const std::array rest{shape, type, stream_getter, timeout};
  return NewTensor(
      rest.data(), DeviceOf(device),
      [&](auto... others) { return commpool_region_allocate(region, others...); },
      [](commpool_buffer* done) {
        UnlockedAnywhere([&] { commpool_buffer_release(done, nullptr); });
      });
}

PyObject* ExportAlias(void* data, std::int32_t gpu, std::int64_t length, std::uint32_t type) {
  const Device device = gpu < 0 ? Device{} : Device{Device::kCuda, gpu};
  return ExportDlpack(nullptr, data, device, Unpack(type), {&length, 1}, /*versioned=*/false);
}

PyObject* DlpackType(PyObject* capsule) {
  DataType type{};
  if (!ReadDlpackType(capsule, type)) return nullptr;
  return PyLong_FromUnsignedLong(std::bit_cast<std::uint32_t>(type));
}

PyMethodDef tensor_functions[] = {
    Entry<ExportRegionTensor>("region_tensor"),
    Entry<ExportAlias>("export_alias"),
    Entry<DlpackType>("dlpack_type"),
    Entry<OnGpuTensor<commpool_buffer_record_stream>>("record_tensor_stream"),
    Entry<OnGpuTensor<commpool_buffer_end_use>>("end_tensor_use"),
    {}};

}  // namespace

PyObject* ExportTensor(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "export_tensor takes 4 arguments");
  const Group& group = Group::Of(self);
  return NewTensor(
      args, group.device,
      [&](auto... rest) { return commpool_group_acquire(group.handle, rest...); },
      [](commpool_buffer* done) { commpool_buffer_release(done, nullptr); });
}

bool AddTensorFunctions(PyObject* module) {
  return PyModule_AddFunctions(module, tensor_functions) == 0;
}

}  // namespace commpool::python
