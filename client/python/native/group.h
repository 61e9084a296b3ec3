// commpool._native.Group, which commpool.Group and commpool.torch.Pool wrap.
#pragma once

#include "client/python/native/native.h"

namespace commpool::python {

struct Group {
  static inline PyTypeObject* type = nullptr;
  static Group& Of(PyObject* self) { return *reinterpret_cast<Group*>(self); }

  PyObject base;
  commpool_group* handle;
  Device device;
  int ranks;
  PyObject* exchange;       // Null if there is none, and once the group is closed.
  PyObject* next_exchange;  // From a rebind. It takes over at its own round 0.
};

// In tensors.cc. It is a method, since that is the quickest way in.
PyObject* ExportTensor(PyObject* self, PyObject* const* args, Py_ssize_t count);

}  // namespace commpool::python
