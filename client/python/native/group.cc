#include "client/python/native/group.h"

#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

namespace commpool::python {
namespace {

// Leaves an exception set if it returns false.
bool RunExchange(Group& group, std::uint64_t round, std::string_view mine, char* all,
                 std::uint8_t* came, double timeout) {
  if (round == 0 && group.next_exchange != nullptr) {
    Py_DecRef(std::exchange(group.exchange, std::exchange(group.next_exchange, nullptr)));
  }
  if (PyErr_Occurred() != nullptr || group.exchange == nullptr) return false;
  const Ref exchange(Py_NewRef(group.exchange));  // Another thread may close the group meanwhile.
  const Ref bytes(PyBytes_FromStringAndSize(mine.data(), static_cast<Py_ssize_t>(mine.size())));
  if (!bytes) return false;
  const Ref answer(PyObject_CallFunction(exchange.get(), "KOd", round, bytes.get(), timeout));
  if (!answer) return false;
  for (int rank = 0; rank < group.ranks; ++rank) {
    const Ref item(PySequence_GetItem(answer.get(), rank));
    if (!item) return false;
    if (item.get() == Py_None) continue;
    if (PyBytes_Size(item.get()) != static_cast<Py_ssize_t>(mine.size())) {
      PyErr_Format(PyExc_ValueError, "the exchange must give %zu bytes or None for rank %d",
                   mine.size(), rank);
      return false;
    }
    std::memcpy(all + rank * mine.size(), PyBytes_AsString(item.get()), mine.size());
    came[rank] = 1;
  }
  return true;
}

// Runs on the thread that called the group, so an exception stays set for Raise() to find.
int Exchange(void* context, std::uint64_t round, const void* mine, std::size_t size, void* all,
             std::uint8_t* came, double timeout) {
  bool done = false;
  Locked([&] {
    done = RunExchange(*static_cast<Group*>(context), round, {static_cast<const char*>(mine), size},
                       static_cast<char*>(all), came, timeout);
  });
  return done ? 0 : 1;
}

void DeallocGroup(PyObject* self) {
  Unlocked([&] { commpool_group_destroy(Group::Of(self).handle); });
  Py_XDECREF(Group::Of(self).exchange);
  Py_XDECREF(Group::Of(self).next_exchange);
  FreeObject(self);
}

template <commpool_status (*function)(commpool_group*)>
PyObject* Plain(PyObject* self, PyObject* /*unused*/) {
  return NoneIf(Call([&] { return function(Group::Of(self).handle); }));
}

// Also lets go of the exchange, which may refer back to the group.
template <commpool_status (*function)(commpool_group*)>
PyObject* Closing(PyObject* self, PyObject* unused) {
  PyObject* result = Plain<function>(self, unused);
  if (result != nullptr) Py_CLEAR(Group::Of(self).exchange);
  return result;
}

PyObject* AddCommunicator(PyObject* self, PyObject* args) {
  void* communicator = nullptr;
  const char* name = nullptr;
  return NoneIf(PyArg_ParseTuple(args, "O&s", ToPointer, &communicator, &name) != 0 && Call([&] {
                  return commpool_group_add_communicator(Group::Of(self).handle, communicator,
                                                         name);
                }));
}

PyObject* DescribeRegistration(PyObject* self, PyObject* argument) {
  void* communicator = nullptr;
  commpool_registration_info info{.struct_size = sizeof info};
  if (ToPointer(argument, &communicator) == 0 || !Call([&] {
        return commpool_group_registration(Group::Of(self).handle, communicator, &info);
      })) {
    return nullptr;
  }
  return Py_BuildValue("iizz", static_cast<int>(info.registration), info.nccl_version,
                       info.local_obstacle, info.window_obstacle);
}

PyObject* Reserve(PyObject* self, PyObject* args) {
  std::uint64_t size = 0;
  double timeout = 0;
  return NoneIf(PyArg_ParseTuple(args, "O&d", ToSize, &size, &timeout) != 0 && Call([&] {
                  return commpool_group_reserve(Group::Of(self).handle, size, timeout);
                }));
}

PyObject* Acquire(PyObject* self, PyObject* args) {
  const Group& group = Group::Of(self);
  PyObject* owner = nullptr;
  std::uint64_t size = 0;
  void* stream = nullptr;
  double timeout = 0;
  commpool_buffer* buffer = nullptr;
  if (PyArg_ParseTuple(args, "OO&O&d", &owner, ToSize, &size, ToPointer, &stream, &timeout) == 0 ||
      !Call([&] { return commpool_group_acquire(group.handle, size, stream, timeout, &buffer); })) {
    return nullptr;
  }
  return NewBuffer(owner, buffer, group.device, stream);
}

PyObject* Unpin(PyObject* self, PyObject* argument) {
  void* stream = nullptr;
  return NoneIf(ToPointer(argument, &stream) != 0 &&
                Call([&] { return commpool_group_unpin(Group::Of(self).handle, stream); }));
}

PyObject* Resume(PyObject* self, PyObject* args) {
  double timeout = 0;
  return NoneIf(PyArg_ParseTuple(args, "d", &timeout) != 0 &&
                Call([&] { return commpool_group_resume(Group::Of(self).handle, timeout); }));
}

PyObject* Rebind(PyObject* self, PyObject* args) {
  Group& group = Group::Of(self);
  PyObject* exchange = nullptr;
  void* communicator = nullptr;
  if (PyArg_ParseTuple(args, "OO&", &exchange, ToPointer, &communicator) == 0) return nullptr;
  const bool callback = exchange != Py_None;
  if (callback) Py_DecRef(std::exchange(group.next_exchange, Py_NewRef(exchange)));
  return NoneIf(Call([&] {
    return commpool_group_rebind(group.handle, callback ? Exchange : nullptr, &group, communicator);
  }));
}

PyObject* Allocator(PyObject* self, PyObject* /*unused*/) {
  commpool_allocator functions{};
  if (!Call([&] { return commpool_group_allocator(Group::Of(self).handle, &functions); })) {
    return nullptr;
  }
  return Py_BuildValue("KK", reinterpret_cast<std::uintptr_t>(functions.allocate),
                       reinterpret_cast<std::uintptr_t>(functions.free));
}

PyObject* Stats(PyObject* self, PyObject* /*unused*/) {
  commpool_stats stats{.struct_size = sizeof stats};
  if (!Call([&] { return commpool_group_stats(Group::Of(self).handle, &stats); })) return nullptr;
#define COMMPOOL_FIELD(name) std::pair(#name, stats.name)
  const auto fields = {COMMPOOL_FIELD(reserved_bytes),
                       COMMPOOL_FIELD(peak_reserved_bytes),
                       COMMPOOL_FIELD(live_bytes),
                       COMMPOOL_FIELD(peak_live_bytes),
                       COMMPOOL_FIELD(registered_bytes),
                       COMMPOOL_FIELD(planned_bytes),
                       COMMPOOL_FIELD(live_buffers),
                       COMMPOOL_FIELD(slabs),
                       COMMPOOL_FIELD(deposited_slabs),
                       COMMPOOL_FIELD(communicators),
                       COMMPOOL_FIELD(local_ranks),
                       COMMPOOL_FIELD(acquires),
                       COMMPOOL_FIELD(planned_acquires),
                       COMMPOOL_FIELD(steps),
                       COMMPOOL_FIELD(plans),
                       COMMPOOL_FIELD(departures),
                       COMMPOOL_FIELD(daemon_calls),
                       COMMPOOL_FIELD(registrations),
                       COMMPOOL_FIELD(exchanges),
                       COMMPOOL_FIELD(pinned_buffers),
                       COMMPOOL_FIELD(segment_bytes),
                       COMMPOOL_FIELD(suspended_bytes)};
#undef COMMPOOL_FIELD
  Ref dictionary(PyDict_New());
  if (!dictionary) return nullptr;
  for (const auto& [name, value] : fields) {
    const Ref number(PyLong_FromUnsignedLongLong(value));
    if (!number || PyDict_SetItemString(dictionary.get(), name, number.get()) < 0) return nullptr;
  }
  return dictionary.release();
}

PyObject* Plan(PyObject* self, PyObject* /*unused*/) {
  std::vector<commpool_plan_entry> entries;
  std::size_t count = 0;
  do {
    entries.resize(count);
    if (!Call([&] {
          return commpool_group_plan(Group::Of(self).handle, entries.data(), entries.size(),
                                     &count);
        })) {
      return nullptr;
    }
  } while (count != entries.size());
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(entries.data()),
                                   static_cast<Py_ssize_t>(count * sizeof(commpool_plan_entry)));
}

PyMethodDef group_methods[] = {{"add_communicator", AddCommunicator, METH_VARARGS, nullptr},
                               {"registration", DescribeRegistration, METH_O, nullptr},
                               {"reserve", Reserve, METH_VARARGS, nullptr},
                               {"acquire", Acquire, METH_VARARGS, nullptr},
                               {"mark_step", Plain<commpool_group_mark_step>, METH_NOARGS, nullptr},
                               {"trim", Plain<commpool_group_trim>, METH_NOARGS, nullptr},
                               {"close", Closing<commpool_group_close>, METH_NOARGS, nullptr},
                               {"abandon", Closing<commpool_group_abandon>, METH_NOARGS, nullptr},
                               {"suspend", Plain<commpool_group_suspend>, METH_NOARGS, nullptr},
                               {"resume", Resume, METH_VARARGS, nullptr},
                               {"rebind", Rebind, METH_VARARGS, nullptr},
                               {"unpin", Unpin, METH_O, nullptr},
                               {"allocator", Allocator, METH_NOARGS, nullptr},
                               {"stats", Stats, METH_NOARGS, nullptr},
                               {"plan", Plan, METH_NOARGS, nullptr},
                               {"export_tensor", Erase(ExportTensor), METH_FASTCALL, nullptr},
                               {"record_tensor_stream", RecordTensorStream, METH_VARARGS, nullptr},
                               {"end_tensor_use", EndTensorUse, METH_VARARGS, nullptr},
                               {}};

PyMethodDef tensor_functions[] = {{"export_alias", ExportAlias, METH_VARARGS, nullptr}, {}};

Ref NewGroup() {
  Ref self(PyType_GenericAlloc(Group::type, 0));
  if (self) Group::Of(self.get()).device = {Device::kCpu, 0};
  return self;
}

}  // namespace

PyObject* OpenGroup(PyObject* /*module*/, PyObject* args) {
  commpool_group_options options{.struct_size = sizeof options};
  commpool_session* session = nullptr;
  PyObject* exchange = nullptr;
  int registration = 0;
  if (PyArg_ParseTuple(args, "O&sssiiippOO&d", ToSession, &session, &options.name, &options.device,
                       &options.job, &options.rank, &options.size, &registration, &options.check,
                       &options.poison, &exchange, ToPointer, &options.exchange_communicator,
                       &options.timeout) == 0) {
    return nullptr;
  }
  options.registration = static_cast<commpool_registration>(registration);
  Ref self = NewGroup();
  if (!self) return nullptr;
  Group& group = Group::Of(self.get());
  group.ranks = options.size;
  if (exchange != Py_None) {
    group.exchange = Py_NewRef(exchange);
    options.exchange = Exchange;
    options.exchange_context = &group;
  }
  if (!Call([&] { return commpool_group_open(session, &options, &group.handle); })) return nullptr;
  group.device = DeviceOf(options.device);
  return self.release();
}

PyObject* OpenDryRun(PyObject* /*module*/, PyObject* granularity) {
  std::uint64_t size = 0;
  Ref self = ToSize(granularity, &size) != 0 ? NewGroup() : nullptr;
  if (!self) return nullptr;
  commpool_group** handle = &Group::Of(self.get()).handle;
  return Call([&] { return commpool_group_open_dry_run(size, handle); }) ? self.release() : nullptr;
}

bool AddGroupType(PyObject* module) {
  PyType_Slot slots[] = {
      {Py_tp_dealloc, Erase<void*>(DeallocGroup)}, {Py_tp_methods, group_methods}, {}};
  PyType_Spec spec = {"commpool._native.Group", sizeof(Group), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  Group::type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return Group::type != nullptr && PyModule_AddType(module, Group::type) == 0 &&
         PyModule_AddFunctions(module, tensor_functions) == 0;
}

}  // namespace commpool::python
