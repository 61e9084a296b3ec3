// The library's handles as capsules, which free them. Their classes are in Python.
#pragma once

#include <typeinfo>

#include "client/python/native/native.h"

namespace commpool::python {

template <typename Handle>
const char* CapsuleName() {
  return typeid(Handle*).name();
}

template <typename Handle, void (*destroy)(Handle*)>
PyObject* NewCapsule(Handle* handle) {
  PyObject* capsule = PyCapsule_New(handle, CapsuleName<Handle>(), [](PyObject* self) {
    auto* owned = static_cast<Handle*>(PyCapsule_GetPointer(self, CapsuleName<Handle>()));
    // At exit the memory that a claim stands for is still there. The daemon sees the death.
    if (!Finalizing()) Unlocked([&] { destroy(owned); });
  });
  if (capsule == nullptr) destroy(handle);
  return capsule;
}

template <typename Handle>
int To(PyObject* capsule, void* handle) {
  *static_cast<void**>(handle) = PyCapsule_GetPointer(capsule, CapsuleName<Handle>());
  return *static_cast<void**>(handle) != nullptr ? 1 : 0;
}

template <typename Handle, void (*close)(Handle*)>
PyObject* Close(PyObject* /*module*/, PyObject* capsule) {
  Handle* handle = nullptr;
  if (To<Handle>(capsule, static_cast<void*>(&handle)) == 0) return nullptr;
  Unlocked([&] { close(handle); });
  Py_RETURN_NONE;
}

}  // namespace commpool::python
