// DLPack capsules. The structs are that standard's ABI, of which Debian's header has only the
// unversioned half.
#include <vector>

#include "client/python/native/native.h"

namespace commpool::python {
namespace {

struct Tensor {
  void* data;
  Device device;
  std::int32_t dimensions;
  DataType type;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Managed {
  static constexpr const char* kCapsule = "dltensor";

  Tensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

// NumPy takes an array for writable only from this form.
struct ManagedVersioned {
  static constexpr const char* kCapsule = "dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context;
  void (*deleter)(ManagedVersioned*);
  std::uint64_t flags;
  Tensor tensor;
};

template <typename Form>
struct Export {
  Form form{};
  std::shared_ptr<void> owner;
  std::vector<std::int64_t> shape;
};

template <typename Form>
PyObject* NewDlpackCapsule(std::shared_ptr<void>&& owner, Tensor tensor,
                           std::span<const std::int64_t> shape) {
  auto* exported = new Export<Form>{.owner = std::move(owner), .shape{shape.begin(), shape.end()}};
  Form& form = exported->form;
  form.tensor = tensor;
  form.tensor.shape = exported->shape.data();
  form.context = exported;
  form.deleter = [](Form* self) { delete static_cast<Export<Form>*>(self->context); };
  PyObject* capsule = PyCapsule_New(&form, Form::kCapsule, [](PyObject* self) {
    // A consumer renames the capsule, and calls the deleter itself.
    if (PyCapsule_IsValid(self, Form::kCapsule) == 0) return;
    auto* unconsumed = static_cast<Form*>(PyCapsule_GetPointer(self, Form::kCapsule));
    unconsumed->deleter(unconsumed);
  });
  if (capsule == nullptr) delete exported;
  return capsule;
}

}  // namespace

PyObject* ExportDlpack(std::shared_ptr<void> owner, void* data, Device device, DataType type,
                       std::span<const std::int64_t> shape, bool versioned) {
  const Tensor tensor{data, device, static_cast<std::int32_t>(shape.size()), type};
  return versioned ? NewDlpackCapsule<ManagedVersioned>(std::move(owner), tensor, shape)
                   : NewDlpackCapsule<Managed>(std::move(owner), tensor, shape);
}

bool ReadDlpackType(PyObject* capsule, DataType& type) {
  const auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kCapsule));
  if (managed != nullptr) type = managed->tensor.type;
  return managed != nullptr;
}

}  // namespace commpool::python
