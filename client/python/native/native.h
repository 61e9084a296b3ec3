// What the files of commpool._native share. Functions that return a PyObject* follow CPython's
// rule: a new reference, or null with an exception set.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <span>

#include "client/python/native/gil.h"
#include "commpool/commpool.h"

namespace commpool::python {

struct DecRef {
  // At shutdown this may be a thread that is being ended, and has no GIL.
  void operator()(PyObject* object) const {
    if (!Finalizing()) Py_DecRef(object);
  }
};
using Ref = std::unique_ptr<PyObject, DecRef>;

// Raises what a signal handler has raised in the call. Or else raises the commpool error for
// `status`, caused by the exception already set if there is one.
std::nullptr_t Raise(commpool_status status, const char* message = commpool_last_error());

// Runs `call`, which may wait, without the GIL. Returns false, having raised, if it failed.
bool Call(auto call) {
  commpool_status status = COMMPOOL_OK;
  Unlocked([&] { status = call(); });
  if (status != COMMPOOL_OK) Raise(status);
  return status == COMMPOOL_OK;
}

// A converter for PyArg_Parse's "O&", from an address to a void*.
int ToPointer(PyObject* object, void* pointer);

// Frees an instance of a heap type.
void FreeObject(PyObject* self);

// CPython's tables take every kind of function as one type.
template <typename To = PyCFunction>
To Erase(auto* function) noexcept {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

// The same numbers as DLDevice.
struct Device {
  enum Type : std::int32_t { kCpu = 1, kCuda = 2 } type = kCpu;
  std::int32_t ordinal = 0;
};

// The same numbers as DLDataType.
struct DataType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

// A DLPack capsule for contiguous memory. It keeps `owner`, which may be null, until its consumer
// is done. The deleter may run on any thread, without the GIL.
PyObject* ExportDlpack(std::shared_ptr<void> owner, void* data, Device device, DataType type,
                       std::span<const std::int64_t> shape, bool versioned);

// The element type in an unconsumed DLPack capsule. Returns false, having raised, if it is not one.
bool ReadDlpackType(PyObject* capsule, DataType& type);

// REQUIRES: the library has accepted `name`.
Device DeviceOf(const char* name);

inline PyObject* NoneIf(bool done) { return done ? Py_NewRef(Py_None) : nullptr; }

// Takes over `handle`, acquired on `stream`. The buffer keeps `group` alive, which is None for a
// named buffer or a parcel.
PyObject* NewBuffer(PyObject* group, commpool_buffer* handle, Device device, void* stream);

// The handle of a Buffer, kept for as long as the result. Null, having raised, if it has none.
std::shared_ptr<commpool_buffer> HandleOf(PyObject* buffer);

// Each adds its file's types and functions to the module, and returns false, having raised, if it
// cannot.
bool AddBufferType(PyObject* module);
bool AddGroupType(PyObject* module);
bool AddCalls(PyObject* module);
bool AddTensorFunctions(PyObject* module);

}  // namespace commpool::python
