// commpool.Buffer. It is written in C++ because a Python class can export a memoryview only from
// Python 3.12 on.
#include <Python.h>
#include <structmember.h>
#include <unistd.h>

#include <new>

#include "client/python/native/native.h"

namespace commpool::python {
namespace {

// Shared by a Buffer and its views. The last of them releases the memory.
struct Hold {
  Hold(commpool_buffer* handle, void* stream) : handle(handle), stream(stream) {}
  Hold(const Hold&) = delete;
  // A release may wait for streams, and unmap a slab.
  ~Hold() {
    UnlockedAnywhere([&] { commpool_buffer_release(handle, stream); });
  }

  commpool_buffer* handle;
  void* stream;
};
using SharedHold = std::shared_ptr<Hold>;

struct Buffer {
  PyObject base;
  PyObject* weak_references;
  PyObject* group;
  SharedHold hold;  // Null once released.
  Device device;
  pid_t owner;
  unsigned long long size;
  unsigned long long slab;
  unsigned long long offset;
};

PyTypeObject* buffer_type = nullptr;

Buffer& Cast(PyObject* self) { return *reinterpret_cast<Buffer*>(self); }

// Returns null, having raised, if the memory cannot be used.
SharedHold Usable(PyObject* self) {
  if (Cast(self).owner != ::getpid()) {
    return Raise(COMMPOOL_FAILED_PRECONDITION, "a forked child cannot use its parent's buffer");
  }
  if (!Cast(self).hold) return Raise(COMMPOOL_FAILED_PRECONDITION, "the buffer has been released");
  return Cast(self).hold;
}

// The Buffer counts as released before another thread can look.
void LetGo(PyObject* self) { const SharedHold last = std::move(Cast(self).hold); }

void Dealloc(PyObject* self) {
  if (Cast(self).weak_references != nullptr) PyObject_ClearWeakRefs(self);
  LetGo(self);
  Cast(self).hold.~SharedHold();
  Py_DECREF(Cast(self).group);
  FreeObject(self);
}

PyObject* Release(PyObject* self, PyObject* args, PyObject* keywords) {
  const char* names[] = {"stream", nullptr};
  PyObject* stream = Py_None;
  if (PyArg_ParseTupleAndKeywords(args, keywords, "|O", const_cast<char**>(names), &stream) == 0) {
    return nullptr;
  }
  SharedHold& hold = Cast(self).hold;
  if (hold && stream != Py_None) {
    void* handle = nullptr;
    if (ToPointer(stream, &handle) == 0) return nullptr;
    hold->stream = handle;
  }
  LetGo(self);
  Py_RETURN_NONE;
}

PyObject* Publish(PyObject* self, PyObject* args, PyObject* keywords) {
  const char* names[] = {"stream", nullptr};
  void* stream = nullptr;
  if (PyArg_ParseTupleAndKeywords(args, keywords, "|O&", const_cast<char**>(names), ToPointer,
                                  &stream) == 0) {
    return nullptr;
  }
  const SharedHold hold = Usable(self);
  return NoneIf(hold && Call([&] { return commpool_buffer_publish(hold->handle, stream); }));
}

template <commpool_status (*function)(commpool_buffer*, void*)>
PyObject* OnStream(PyObject* self, PyObject* argument) {
  void* stream = nullptr;
  const SharedHold hold = Usable(self);
  if (!hold || ToPointer(argument, &stream) == 0 ||
      !Call([&] { return function(hold->handle, stream); })) {
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* PinFor(PyObject* self, PyObject* argument) {
  const char* device = nullptr;
  const SharedHold hold = Usable(self);
  return NoneIf(hold && PyArg_Parse(argument, "s", &device) != 0 &&
                Call([&] { return commpool_buffer_pin(hold->handle, device); }));
}

PyObject* Enter(PyObject* self, PyObject* /*unused*/) { return Py_NewRef(self); }

PyObject* Exit(PyObject* self, PyObject* /*exception*/) {
  LetGo(self);
  Py_RETURN_NONE;
}

PyObject* DlpackDevice(PyObject* self, PyObject* /*unused*/) {
  return Py_BuildValue("ii", Cast(self).device.type, Cast(self).device.ordinal);
}

// In DLPack's numbering -1 asks for no ordering, and None means the default stream.
bool HandToConsumer(const Hold& hold, PyObject* number) {
  const Py_ssize_t value = number == Py_None ? 0 : PyLong_AsSsize_t(number);
  if (value == -1) return PyErr_Occurred() == nullptr;
  return Call(
      [&] { return commpool_buffer_hand_to_stream(hold.handle, reinterpret_cast<void*>(value)); });
}

PyObject* Dlpack(PyObject* self, PyObject* args, PyObject* keywords) {
  const char* names[] = {"stream", "max_version", "dl_device", "copy", nullptr};
  PyObject* stream = Py_None;
  PyObject* version = Py_None;
  PyObject* device = Py_None;
  PyObject* copy = Py_None;
  if (PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", const_cast<char**>(names), &stream,
                                  &version, &device, &copy) == 0) {
    return nullptr;
  }
  const Buffer& buffer = Cast(self);
  int major = 0;
  int minor = 0;
  int type = buffer.device.type;
  int ordinal = buffer.device.ordinal;
  if ((version != Py_None && PyArg_Parse(version, "(ii)", &major, &minor) == 0) ||
      (device != Py_None && PyArg_Parse(device, "(ii)", &type, &ordinal) == 0)) {
    return nullptr;
  }
  if (copy == Py_True || type != buffer.device.type || ordinal != buffer.device.ordinal) {
    return PyErr_Format(PyExc_BufferError, "a buffer is exported in place, and never copied");
  }
  const SharedHold hold = Usable(self);
  if (!hold || !HandToConsumer(*hold, stream)) return nullptr;
  constexpr DataType kUint8{.code = 1, .bits = 8, .lanes = 1};
  const auto length = static_cast<std::int64_t>(buffer.size);
  return ExportDlpack(hold, commpool_buffer_data(hold->handle), buffer.device, kUint8, {&length, 1},
                      major >= 1);
}

int GetView(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  SharedHold hold = Usable(self);
  if (!hold) return -1;
  void* data = commpool_buffer_data(hold->handle);
  if (Cast(self).device.type != Device::kCpu || data == nullptr) {
    PyErr_SetString(PyExc_BufferError, "only a buffer in host memory has a memoryview: use DLPack");
    return -1;
  }
  const auto size = static_cast<Py_ssize_t>(Cast(self).size);
  if (PyBuffer_FillInfo(view, self, data, size, /*readonly=*/0, flags) < 0) return -1;
  view->internal = new SharedHold(std::move(hold));
  return 0;
}

void DropView(PyObject* /*self*/, Py_buffer* view) {
  delete static_cast<SharedHold*>(view->internal);
}

PyObject* Address(PyObject* self, void* /*closure*/) {
  const SharedHold hold = Usable(self);
  return hold ? PyLong_FromVoidPtr(commpool_buffer_data(hold->handle)) : nullptr;
}

PyObject* Released(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(Cast(self).hold ? 0 : 1);
}

PyObject* Revoked(PyObject* self, void* /*closure*/) {
  std::int32_t revoked = 0;
  const SharedHold hold = Usable(self);
  if (!hold || !Call([&] { return commpool_buffer_revoked(hold->handle, &revoked); })) {
    return nullptr;
  }
  return PyBool_FromLong(revoked);
}

template <bool of_lease>
PyObject* Version(PyObject* self, void* /*closure*/) {
  std::int64_t number = 0;
  std::uint64_t id = 0;
  const SharedHold hold = Usable(self);
  if (!hold || !Call([&] { return commpool_buffer_version(hold->handle, &number, &id); })) {
    return nullptr;
  }
  return of_lease ? PyLong_FromUnsignedLongLong(id) : PyLong_FromLongLong(number);
}

PyObject* Stamp(PyObject* self, void* /*closure*/) {
  std::uint64_t stamp = 0;
  const SharedHold hold = Usable(self);
  if (!hold || !Call([&] { return commpool_buffer_stamp(hold->handle, &stamp); })) return nullptr;
  return PyLong_FromUnsignedLongLong(stamp);
}

Py_ssize_t Length(PyObject* self) { return static_cast<Py_ssize_t>(Cast(self).size); }

PyObject* Repr(PyObject* self) {
  const Buffer& buffer = Cast(self);
  return PyUnicode_FromFormat("<commpool.Buffer of %llu bytes at offset %llu of slab %llu%s>",
                              buffer.size, buffer.offset, buffer.slab,
                              buffer.hold ? "" : ", released");
}

PyMethodDef methods[] = {
    {"release", Erase(Release), METH_VARARGS | METH_KEYWORDS,
     "Give the memory back once no view of it is left. Releasing twice does nothing."},
    {"publish", Erase(Publish), METH_VARARGS | METH_KEYWORDS,
     "Wait for the writer's streams, then let others open a buffer from create or draft."},
    {"record_stream", OnStream<commpool_buffer_record_stream>, METH_O,
     "Note that the buffer is also used on a stream."},
    {"end_use", OnStream<commpool_buffer_end_use>, METH_O,
     "Say that the work now on a stream is the buffer's last use, and follows all the others."},
    {"pin", PinFor, METH_O, "Pin shared host memory, for fast copies by a GPU such as 'cuda:0'."},
    {"__enter__", Enter, METH_NOARGS, nullptr},
    {"__exit__", Exit, METH_VARARGS, nullptr},
    {"__dlpack__", Erase(Dlpack), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"__dlpack_device__", DlpackDevice, METH_NOARGS, nullptr},
    {}};

PyMemberDef members[] = {
    {"size", T_ULONGLONG, offsetof(Buffer, size), READONLY, "In bytes."},
    {"slab", T_ULONGLONG, offsetof(Buffer, slab), READONLY, "Which of the group's slabs, from 1."},
    {"offset", T_ULONGLONG, offsetof(Buffer, offset), READONLY, "Where in that slab."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Buffer, weak_references), READONLY, nullptr},
    {}};

PyGetSetDef properties[] = {{"address", Address, nullptr, "The host or device pointer."},
                            {"revoked", Revoked, nullptr, "Whether an operator wants it back."},
                            {"version", Version<false>, nullptr, "The number of a version."},
                            {"lease_id", Version<true>, nullptr, "What others join a draft by."},
                            {"stamp", Stamp, nullptr, "What tells a version from every other."},
                            {"released", Released, nullptr, "Whether release() has been called."},
                            {}};

}  // namespace

PyObject* NewBuffer(PyObject* group, commpool_buffer* handle, Device device, void* stream) {
  auto hold = std::make_shared<Hold>(handle, stream);
  PyObject* self = PyType_GenericAlloc(buffer_type, 0);
  if (self == nullptr) return nullptr;
  Buffer& buffer = Cast(self);
  new (&buffer.hold) SharedHold(std::move(hold));
  buffer.group = Py_NewRef(group);
  buffer.device = device;
  buffer.owner = ::getpid();
  buffer.size = commpool_buffer_size(handle);
  buffer.slab = commpool_buffer_slab(handle);
  buffer.offset = commpool_buffer_offset(handle);
  return self;
}

std::shared_ptr<commpool_buffer> HandleOf(PyObject* buffer) {
  if (Py_TYPE(buffer) != buffer_type) return Raise(COMMPOOL_INVALID_ARGUMENT, "expected a Buffer");
  const SharedHold hold = Usable(buffer);
  return hold ? std::shared_ptr<commpool_buffer>(hold, hold->handle) : nullptr;
}

bool AddBufferType(PyObject* module) {
  PyType_Slot slots[] = {
      {Py_tp_doc, const_cast<char*>("A range of a slab, seen through memoryview or DLPack.")},
      {Py_tp_dealloc, Erase<void*>(Dealloc)},
      {Py_tp_repr, Erase<void*>(Repr)},
      {Py_tp_methods, methods},
      {Py_tp_members, members},
      {Py_tp_getset, properties},
      {Py_mp_length, Erase<void*>(Length)},
      {Py_bf_getbuffer, Erase<void*>(GetView)},
      {Py_bf_releasebuffer, Erase<void*>(DropView)},
      {}};
  PyType_Spec spec = {"commpool.Buffer", sizeof(Buffer), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  buffer_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return buffer_type != nullptr && PyModule_AddType(module, buffer_type) == 0;
}

}  // namespace commpool::python
