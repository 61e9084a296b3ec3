// Regions and turns. Their classes are in Python, over the capsules made here.
#include <vector>

#include "client/python/native/capsules.h"
#include "client/python/native/group.h"

namespace commpool::python {
namespace {

PyObject* OpenRegion(PyObject* /*module*/, PyObject* args) {
  commpool_session* session = nullptr;
  commpool_region_options options{.struct_size = sizeof options};
  commpool_region* region = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O&ssspp", ToSession, &session, &options.name, &options.device,
                       &options.job, &options.discard, &options.frozen) != 0 &&
      Call([&] { return commpool_region_open(session, &options, &region); });
  return done ? NewCapsule<commpool_region, commpool_region_destroy>(region) : nullptr;
}

PyObject* RegionAllocate(PyObject* /*module*/, PyObject* args) {
  commpool_region* region = nullptr;
  const char* device = nullptr;
  std::uint64_t size = 0;
  void* stream = nullptr;
  double timeout = 0;
  commpool_buffer* buffer = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O&sO&O&d", To<commpool_region>, &region, &device, ToSize, &size,
                       ToPointer, &stream, &timeout) != 0 &&
      Call([&] { return commpool_region_allocate(region, size, stream, timeout, &buffer); });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(device), stream) : nullptr;
}

PyObject* RegionAllocator(PyObject* /*module*/, PyObject* capsule) {
  commpool_region* region = nullptr;
  commpool_allocator functions{};
  if (To<commpool_region>(capsule, static_cast<void*>(&region)) == 0 ||
      !Call([&] { return commpool_region_allocator(region, &functions); })) {
    return nullptr;
  }
  return Py_BuildValue("KK", reinterpret_cast<std::uintptr_t>(functions.allocate),
                       reinterpret_cast<std::uintptr_t>(functions.free));
}

PyObject* RegionSuspend(PyObject* /*module*/, PyObject* args) {
  commpool_region* region = nullptr;
  int keep = 0;
  double timeout = 0;
  return NoneIf(PyArg_ParseTuple(args, "O&id", To<commpool_region>, &region, &keep, &timeout) !=
                    0 &&
                Call([&] { return commpool_region_suspend(region, keep, timeout); }));
}

PyObject* RegionCover(PyObject* /*module*/, PyObject* args) {
  commpool_region* region = nullptr;
  int covered = 0;
  return NoneIf(PyArg_ParseTuple(args, "O&p", To<commpool_region>, &region, &covered) != 0 &&
                Call([&] { return commpool_region_cover(region, covered); }));
}

PyObject* RegionStats(PyObject* /*module*/, PyObject* capsule) {
  commpool_region* region = nullptr;
  commpool_region_stats s{.struct_size = sizeof s};
  if (To<commpool_region>(capsule, static_cast<void*>(&region)) == 0 ||
      !Call([&] { return commpool_region_get_stats(region, &s); })) {
    return nullptr;
  }
  return Py_BuildValue("KKKKKKKKddKNN", reinterpret_cast<std::uintptr_t>(s.base), s.address_bytes,
                       s.chunk_bytes, s.size_bytes, s.resident_bytes, s.parked_bytes, s.live_bytes,
                       s.segment_bytes, s.wait_seconds, s.copy_seconds, s.copied_bytes,
                       PyBool_FromLong(s.suspended), PyBool_FromLong(s.revoked));
}

// Takes a handle and a timeout.
template <typename Handle, commpool_status (*function)(Handle*, double)>
PyObject* Waiting(PyObject* /*module*/, PyObject* args) {
  Handle* handle = nullptr;
  double timeout = 0;
  return NoneIf(PyArg_ParseTuple(args, "O&d", To<Handle>, &handle, &timeout) != 0 &&
                Call([&] { return function(handle, timeout); }));
}

// `parts` is a tuple of regions' capsules and of groups.
PyObject* OpenTurn(PyObject* /*module*/, PyObject* args) {
  commpool_session* session = nullptr;
  PyObject* parts = nullptr;
  commpool_turn_options options{.struct_size = sizeof options};
  if (PyArg_ParseTuple(args, "O&O!O&ssi", ToSession, &session, &PyTuple_Type, &parts, ToSize,
                       &options.extra, &options.device, &options.job, &options.priority) == 0) {
    return nullptr;
  }
  std::vector<commpool_region*> regions;
  std::vector<commpool_group*> groups;
  for (Py_ssize_t i = 0; i < PyTuple_Size(parts); ++i) {
    PyObject* part = PyTuple_GetItem(parts, i);
    if (Py_TYPE(part) == Group::type) {
      groups.push_back(Group::Of(part).handle);
    } else if (To<commpool_region>(part, static_cast<void*>(&regions.emplace_back())) == 0) {
      return nullptr;
    }
  }
  options.regions = regions.data();
  options.region_count = regions.size();
  options.groups = groups.data();
  options.group_count = groups.size();
  commpool_turn* turn = nullptr;
  if (!Call([&] { return commpool_turn_open(session, &options, &turn); })) return nullptr;
  return NewCapsule<commpool_turn, commpool_turn_destroy>(turn);
}

PyObject* TurnWanted(PyObject* /*module*/, PyObject* capsule) {
  commpool_turn* turn = nullptr;
  std::int32_t wanted = 0;
  const bool done = To<commpool_turn>(capsule, static_cast<void*>(&turn)) != 0 &&
                    Call([&] { return commpool_turn_wanted(turn, &wanted); });
  return done ? PyBool_FromLong(wanted) : nullptr;
}

PyMethodDef turn_functions[] = {
    {"open_region", OpenRegion, METH_VARARGS, nullptr},
    {"region_allocate", RegionAllocate, METH_VARARGS, nullptr},
    {"region_tensor", ExportRegionTensor, METH_VARARGS, nullptr},
    {"region_allocator", RegionAllocator, METH_O, nullptr},
    {"region_suspend", RegionSuspend, METH_VARARGS, nullptr},
    {"region_resume", Waiting<commpool_region, commpool_region_resume>, METH_VARARGS, nullptr},
    {"region_cover", RegionCover, METH_VARARGS, nullptr},
    {"region_stats", RegionStats, METH_O, nullptr},
    {"close_region", Close<commpool_region, commpool_region_close>, METH_O, nullptr},
    {"open_turn", OpenTurn, METH_VARARGS, nullptr},
    {"turn_take", Waiting<commpool_turn, commpool_turn_take>, METH_VARARGS, nullptr},
    {"turn_release", Waiting<commpool_turn, commpool_turn_release>, METH_VARARGS, nullptr},
    {"turn_release_alone", Waiting<commpool_turn, commpool_turn_release_alone>, METH_VARARGS,
     nullptr},
    {"turn_wanted", TurnWanted, METH_O, nullptr},
    {"close_turn", Close<commpool_turn, commpool_turn_close>, METH_O, nullptr},
    {}};

}  // namespace

bool AddTurnFunctions(PyObject* module) {
  return PyModule_AddFunctions(module, turn_functions) == 0;
}

}  // namespace commpool::python
