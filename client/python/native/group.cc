#include "client/python/native/group.h"

#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "client/python/native/forward.h"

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

// Also lets go of the exchange, which may refer back to the group.
template <commpool_status (*function)(commpool_group*)>
PyObject* Closing(Group* group) {
  if (!Call([&] { return function(group->handle); })) return nullptr;
  Py_CLEAR(group->exchange);
  Py_RETURN_NONE;
}

PyObject* Acquire(Group* group, PyObject* owner, std::uint64_t size, void* stream, double timeout) {
  commpool_buffer* buffer = nullptr;
  const bool done =
      Call([&] { return commpool_group_acquire(group->handle, size, stream, timeout, &buffer); });
  return done ? NewBuffer(owner, buffer, group->device, stream) : nullptr;
}

PyObject* Rebind(Group* group, PyObject* exchange, void* communicator) {
  const bool callback = exchange != Py_None;
  if (callback) Py_DecRef(std::exchange(group->next_exchange, Py_NewRef(exchange)));
  return NoneIf(Call([&] {
    return commpool_group_rebind(group->handle, callback ? Exchange : nullptr, group, communicator);
  }));
}

PyObject* Plan(commpool_group* group) {
  std::vector<commpool_plan_entry> entries;
  std::size_t count = 0;
  do {
    entries.resize(count);
    if (!Call([&] { return commpool_group_plan(group, entries.data(), entries.size(), &count); })) {
      return nullptr;
    }
  } while (count != entries.size());
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(entries.data()),
                                   static_cast<Py_ssize_t>(count * sizeof(commpool_plan_entry)));
}

Ref NewGroup() {
  Ref self(PyType_GenericAlloc(Group::type, 0));
  if (self) Group::Of(self.get()).device = {Device::kCpu, 0};
  return self;
}

PyObject* OpenGroup(commpool_session* session, const char* name, const char* device,
                    const char* job, std::int32_t rank, std::int32_t size,
                    std::int32_t registration, bool check, bool poison, PyObject* exchange,
                    void* communicator, double timeout) {
  commpool_group_options options{sizeof options,
                                 name,
                                 device,
                                 job,
                                 rank,
                                 size,
                                 static_cast<commpool_registration>(registration),
                                 check,
                                 poison,
                                 nullptr,
                                 nullptr,
                                 communicator,
                                 timeout};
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

PyObject* OpenDryRun(std::uint64_t size) {
  Ref self = NewGroup();
  if (!self) return nullptr;
  commpool_group** handle = &Group::Of(self.get()).handle;
  return Call([&] { return commpool_group_open_dry_run(size, handle); }) ? self.release() : nullptr;
}

PyMethodDef group_methods[] = {{"export_tensor", Erase(ExportTensor), METH_FASTCALL, nullptr}, {}};

PyMethodDef group_functions[] = {Entry<OpenGroup>("group_open"),
                                 Entry<OpenDryRun>("group_open_dry_run"),
                                 Entry<Acquire>("group_acquire"),
                                 Entry<Rebind>("group_rebind"),
                                 Entry<Plan>("group_plan"),
                                 Entry<Closing<commpool_group_close>>("group_close"),
                                 Entry<Closing<commpool_group_abandon>>("group_abandon"),
                                 {}};

}  // namespace

bool AddGroupType(PyObject* module) {
  PyType_Slot slots[] = {
      {Py_tp_dealloc, Erase<void*>(DeallocGroup)}, {Py_tp_methods, group_methods}, {}};
  PyType_Spec spec = {"commpool._native.Group", sizeof(Group), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  Group::type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return Group::type != nullptr && PyModule_AddType(module, Group::type) == 0 &&
         PyModule_AddFunctions(module, group_functions) == 0;
}

}  // namespace commpool::python
