// Claims, named buffers, versions and hand-offs. Their classes are in Python, over these capsules.
#include "client/python/native/capsules.h"
#include "client/python/native/group.h"

namespace commpool::python {
namespace {

PyObject* Claim(PyObject* /*module*/, PyObject* args) {
  commpool_session* session = nullptr;
  const char* device = nullptr;
  std::uint64_t size = 0;
  const char* job = nullptr;
  double timeout = 0;
  commpool_claim* claim = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O&sO&sd", ToSession, &session, &device, ToSize, &size, &job,
                       &timeout) != 0 &&
      Call([&] { return commpool_session_claim(session, device, size, job, timeout, &claim); });
  return done ? NewCapsule<commpool_claim, commpool_claim_release>(claim) : nullptr;
}

PyObject* GroupClaim(PyObject* /*module*/, PyObject* args) {
  PyObject* group = nullptr;
  std::uint64_t size = 0;
  double timeout = 0;
  commpool_claim* claim = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O!O&d", Group::type, &group, ToSize, &size, &timeout) != 0 &&
      Call([&] { return commpool_group_claim(Group::Of(group).handle, size, timeout, &claim); });
  return done ? NewCapsule<commpool_claim, commpool_claim_release>(claim) : nullptr;
}

PyObject* ClaimRevoked(PyObject* /*module*/, PyObject* capsule) {
  commpool_claim* claim = nullptr;
  std::int32_t revoked = 0;
  const bool done = To<commpool_claim>(capsule, static_cast<void*>(&claim)) != 0 &&
                    Call([&] { return commpool_claim_revoked(claim, &revoked); });
  return done ? PyBool_FromLong(revoked) : nullptr;
}

PyObject* ResizeClaim(PyObject* /*module*/, PyObject* args) {
  commpool_claim* claim = nullptr;
  std::uint64_t size = 0;
  double timeout = 0;
  return NoneIf(
      PyArg_ParseTuple(args, "O&O&d", To<commpool_claim>, &claim, ToSize, &size, &timeout) != 0 &&
      Call([&] { return commpool_claim_resize(claim, size, timeout); }));
}

PyObject* Create(PyObject* /*module*/, PyObject* args) {
  commpool_session* session = nullptr;
  const char* device = nullptr;
  const char* name = nullptr;
  std::uint64_t size = 0;
  double ttl = 0;
  double timeout = 0;
  commpool_buffer* buffer = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O&ssO&dd", ToSession, &session, &device, &name, ToSize, &size, &ttl,
                       &timeout) != 0 &&
      Call([&] {
        return commpool_session_create(session, device, name, size, ttl, timeout, &buffer);
      });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(device), nullptr) : nullptr;
}

// The arguments of a call that waits for a name.
struct Lookup {
  commpool_session* session = nullptr;
  const char* device = nullptr;
  const char* name = nullptr;
  double timeout = 0;
};

template <auto function>
PyObject* Open(PyObject* /*module*/, PyObject* args) {
  Lookup from;
  commpool_buffer* buffer = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O&ssd", ToSession, &from.session, &from.device, &from.name,
                       &from.timeout) != 0 &&
      Call([&] { return function(from.session, from.device, from.name, from.timeout, &buffer); });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(from.device), nullptr) : nullptr;
}

PyObject* Draft(PyObject* /*module*/, PyObject* args) {
  Lookup to;
  std::uint64_t size = 0;
  long long version = 0;
  double ttl = 0;
  commpool_buffer* buffer = nullptr;
  const bool done = PyArg_ParseTuple(args, "O&ssO&Ldd", ToSession, &to.session, &to.device,
                                     &to.name, ToSize, &size, &version, &ttl, &to.timeout) != 0 &&
                    Call([&] {
                      return commpool_session_draft(to.session, to.device, to.name, size, version,
                                                    ttl, to.timeout, &buffer);
                    });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(to.device), nullptr) : nullptr;
}

PyObject* JoinDraft(PyObject* /*module*/, PyObject* args) {
  Lookup to;
  unsigned long long id = 0;
  commpool_buffer* buffer = nullptr;
  const bool done =
      PyArg_ParseTuple(args, "O&ssdK", ToSession, &to.session, &to.device, &to.name, &to.timeout,
                       &id) != 0 &&
      Call([&] {
        return commpool_session_join_draft(to.session, to.device, to.name, id, to.timeout, &buffer);
      });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(to.device), nullptr) : nullptr;
}

PyObject* Fetch(PyObject* /*module*/, PyObject* args) {
  Lookup from;
  long long given = 0;
  if (PyArg_ParseTuple(args, "O&ssd|L", ToSession, &from.session, &from.device, &from.name,
                       &from.timeout, &given) == 0) {
    return nullptr;
  }
  const std::int64_t too_old = given;
  const std::int64_t* newer_than = PyTuple_Size(args) > 4 ? &too_old : nullptr;
  commpool_buffer* buffer = nullptr;
  const bool done = Call([&] {
    return commpool_session_fetch(from.session, from.device, from.name, newer_than, from.timeout,
                                  &buffer);
  });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(from.device), nullptr) : nullptr;
}

PyObject* Unlink(PyObject* /*module*/, PyObject* args) {
  commpool_session* session = nullptr;
  const char* device = nullptr;
  const char* name = nullptr;
  return NoneIf(PyArg_ParseTuple(args, "O&ss", ToSession, &session, &device, &name) != 0 &&
                Call([&] { return commpool_session_unlink(session, device, name); }));
}

PyObject* OpenSender(PyObject* /*module*/, PyObject* args) {
  Lookup to;
  int readers = 0;
  std::uint64_t bucket = 0;
  commpool_sender* sender = nullptr;
  if (PyArg_ParseTuple(args, "O&ssiO&d", ToSession, &to.session, &to.device, &to.name, &readers,
                       ToSize, &bucket, &to.timeout) == 0 ||
      !Call([&] {
        return commpool_sender_open(to.session, to.device, to.name, readers, bucket, to.timeout,
                                    &sender);
      })) {
    return nullptr;
  }
  bucket = commpool_sender_bucket_bytes(sender);
  const unsigned format = commpool_sender_note_format(sender);
  return Py_BuildValue("NKI", NewCapsule<commpool_sender, commpool_sender_destroy>(sender), bucket,
                       format);
}

PyObject* SenderNext(PyObject* /*module*/, PyObject* args) {
  commpool_sender* sender = nullptr;
  const char* device = nullptr;
  std::uint64_t least = 0;
  void* stream = nullptr;
  commpool_buffer* room = nullptr;
  const bool done = PyArg_ParseTuple(args, "O&sO&O&", To<commpool_sender>, &sender, &device, ToSize,
                                     &least, ToPointer, &stream) != 0 &&
                    Call([&] { return commpool_sender_next(sender, least, &room); });
  return done ? NewBuffer(Py_None, room, DeviceOf(device), stream) : nullptr;
}

PyObject* SenderPost(PyObject* /*module*/, PyObject* args) {
  commpool_sender* sender = nullptr;
  PyObject* buffer = nullptr;
  std::uint64_t size = 0;
  PyObject* note = nullptr;
  void* stream = nullptr;
  if (PyArg_ParseTuple(args, "O&OO&SO&", To<commpool_sender>, &sender, &buffer, ToSize, &size,
                       &note, ToPointer, &stream) == 0) {
    return nullptr;
  }
  const char* text = PyBytes_AsString(note);
  const auto length = static_cast<std::size_t>(PyBytes_Size(note));
  const std::shared_ptr<commpool_buffer> room = HandleOf(buffer);
  return NoneIf(room && Call([&] {
                  return commpool_sender_post(sender, room.get(), size, text, length, stream);
                }));
}

PyObject* SenderFinish(PyObject* /*module*/, PyObject* capsule) {
  commpool_sender* sender = nullptr;
  return NoneIf(To<commpool_sender>(capsule, static_cast<void*>(&sender)) != 0 &&
                Call([&] { return commpool_sender_finish(sender); }));
}

PyObject* OpenReceiver(PyObject* /*module*/, PyObject* args) {
  Lookup from;
  unsigned format = 0;
  commpool_receiver* receiver = nullptr;
  const bool done = PyArg_ParseTuple(args, "O&ssdI", ToSession, &from.session, &from.device,
                                     &from.name, &from.timeout, &format) != 0 &&
                    Call([&] {
                      return commpool_receiver_open_format(from.session, from.device, from.name,
                                                           format, from.timeout, &receiver);
                    });
  return done ? NewCapsule<commpool_receiver, commpool_receiver_destroy>(receiver) : nullptr;
}

PyObject* ReceiverNext(PyObject* /*module*/, PyObject* args) {
  commpool_receiver* receiver = nullptr;
  const char* device = nullptr;
  void* stream = nullptr;
  commpool_buffer* parcel = nullptr;
  const void* note = nullptr;
  std::size_t size = 0;
  if (PyArg_ParseTuple(args, "O&sO&", To<commpool_receiver>, &receiver, &device, ToPointer,
                       &stream) == 0 ||
      !Call([&] { return commpool_receiver_next(receiver, &parcel, &note, &size); })) {
    return nullptr;
  }
  if (parcel == nullptr) Py_RETURN_NONE;
  return Py_BuildValue(
      "NN", NewBuffer(Py_None, parcel, DeviceOf(device), stream),
      PyBytes_FromStringAndSize(static_cast<const char*>(note), static_cast<Py_ssize_t>(size)));
}

PyMethodDef sharing_functions[] = {
    {"claim", Claim, METH_VARARGS, nullptr},
    {"group_claim", GroupClaim, METH_VARARGS, nullptr},
    {"claim_revoked", ClaimRevoked, METH_O, nullptr},
    {"resize_claim", ResizeClaim, METH_VARARGS, nullptr},
    {"close_claim", Close<commpool_claim, commpool_claim_close>, METH_O, nullptr},
    {"create", Create, METH_VARARGS, nullptr},
    {"open", Open<commpool_session_open>, METH_VARARGS, nullptr},
    {"attach", Open<commpool_session_attach>, METH_VARARGS, nullptr},
    {"draft", Draft, METH_VARARGS, nullptr},
    {"join_draft", JoinDraft, METH_VARARGS, nullptr},
    {"fetch", Fetch, METH_VARARGS, nullptr},
    {"unlink", Unlink, METH_VARARGS, nullptr},
    {"open_sender", OpenSender, METH_VARARGS, nullptr},
    {"sender_next", SenderNext, METH_VARARGS, nullptr},
    {"sender_post", SenderPost, METH_VARARGS, nullptr},
    {"sender_finish", SenderFinish, METH_O, nullptr},
    {"open_receiver", OpenReceiver, METH_VARARGS, nullptr},
    {"receiver_next", ReceiverNext, METH_VARARGS, nullptr},
    {"close_sender", Close<commpool_sender, commpool_sender_close>, METH_O, nullptr},
    {"close_receiver", Close<commpool_receiver, commpool_receiver_close>, METH_O, nullptr},
    {}};

}  // namespace

bool AddSharingFunctions(PyObject* module) {
  return PyModule_AddFunctions(module, sharing_functions) == 0 &&
         PyModule_AddIntConstant(module, "max_note_bytes", COMMPOOL_MAX_NOTE_BYTES) == 0;
}

}  // namespace commpool::python
