// The calls of commpool.h that the binding only forwards, and those on handles that need more.
#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "client/python/native/forward.h"

namespace commpool::python {
namespace {

// Ends the handle's waits and frees it, whoever still refers to the capsule. It first lets the
// calls of other threads return, which those that wait for room do within 0.1 s. A call that takes
// longer, or that this one is inside of, frees the handle as it returns.
PyObject* CloseHandle(PyObject* capsule) {
  auto* handle = static_cast<Handle*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
  if (handle == nullptr) return nullptr;
  const std::shared_ptr<void> pointer = std::move(handle->pointer);
  if (!pointer) Py_RETURN_NONE;
  Unlocked([&] {
    handle->end_waits(pointer.get());
    if (Handle::calls_here > 0 || handle->owner != ::getpid()) return;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (pointer.use_count() > 1 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  Py_RETURN_NONE;
}

PyObject* Connect(PyObject* path, const char* space, const char* job) {
  const char* dir = nullptr;
  commpool_session* session = nullptr;
  if (path != Py_None && PyArg_Parse(path, "y", &dir) == 0) return nullptr;
  if (!Call([&] { return commpool_connect_as(dir, space, job, &session); })) return nullptr;
  return NewCapsule(session);
}

commpool_status OpenRegion(commpool_session* session, const char* name, const char* device,
                           const char* job, bool discard, bool frozen, bool trimmed,
                           commpool_region** region) {
  const commpool_region_options options{sizeof options, name,   device, job,
                                        discard,        frozen, trimmed};
  return commpool_region_open(session, &options, region);
}

PyObject* RegionAllocate(commpool_region* region, const char* device, std::uint64_t size,
                         void* stream, double timeout) {
  commpool_buffer* buffer = nullptr;
  const bool done =
      Call([&] { return commpool_region_allocate(region, size, stream, timeout, &buffer); });
  return done ? NewBuffer(Py_None, buffer, DeviceOf(device), stream) : nullptr;
}

// `spans` are the bytes of an array of commpool_span.
PyObject* RegionSkip(commpool_region* region, PyObject* spans) {
  char* bytes = nullptr;
  Py_ssize_t length = 0;
  if (PyBytes_AsStringAndSize(spans, &bytes, &length) < 0) return nullptr;
  std::vector<commpool_span> all(length / sizeof(commpool_span));
  std::copy_n(bytes, all.size() * sizeof(commpool_span), reinterpret_cast<char*>(all.data()));
  return NoneIf(Call([&] { return commpool_region_skip(region, all.data(), all.size()); }));
}

// `parts` is a tuple of regions and groups.
PyObject* OpenTurn(commpool_session* session, PyObject* parts, std::uint64_t extra,
                   const char* device, const char* job, std::int32_t priority, bool lazy,
                   std::uint64_t size) {
  std::vector<commpool_region*> regions;
  std::vector<commpool_group*> groups;
  for (Py_ssize_t i = 0; i < PyTuple_Size(parts); ++i) {
    PyObject* part = PyTuple_GetItem(parts, i);
    if (Py_TYPE(part) == Group::type) {
      groups.push_back(Group::Of(part).handle);
    } else if (Argument<commpool_region*> region; region.Take(&part)) {
      regions.push_back(region.get());  // A region's handle is freed only with its capsule.
    } else {
      return nullptr;
    }
  }
  const commpool_turn_options options{sizeof options,
                                      regions.data(),
                                      regions.size(),
                                      groups.data(),
                                      groups.size(),
                                      extra,
                                      device,
                                      job,
                                      priority,
                                      lazy,
                                      size};
  commpool_turn* turn = nullptr;
  if (!Call([&] { return commpool_turn_open(session, &options, &turn); })) return nullptr;
  return NewCapsule(turn);
}

PyObject* SenderNext(commpool_sender* sender, const char* device, std::uint64_t least,
                     void* stream) {
  commpool_buffer* room = nullptr;
  if (!Call([&] { return commpool_sender_next(sender, least, &room); })) return nullptr;
  return NewBuffer(Py_None, room, DeviceOf(device), stream);
}

PyObject* SenderPost(commpool_sender* sender, PyObject* buffer, std::uint64_t size, PyObject* note,
                     void* stream) {
  char* text = nullptr;
  Py_ssize_t length = 0;
  if (PyBytes_AsStringAndSize(note, &text, &length) < 0) return nullptr;
  const std::shared_ptr<commpool_buffer> room = HandleOf(buffer);
  return NoneIf(room && Call([&] {
                  return commpool_sender_post(sender, room.get(), size, text, length, stream);
                }));
}

PyObject* ReceiverNext(commpool_receiver* receiver, const char* device, void* stream) {
  commpool_buffer* parcel = nullptr;
  const void* note = nullptr;
  std::size_t size = 0;
  if (!Call([&] { return commpool_receiver_next(receiver, &parcel, &note, &size); })) {
    return nullptr;
  }
  if (parcel == nullptr) Py_RETURN_NONE;
  return Py_BuildValue(
      "NN", NewBuffer(Py_None, parcel, DeviceOf(device), stream),
      PyBytes_FromStringAndSize(static_cast<const char*>(note), static_cast<Py_ssize_t>(size)));
}

// `./dev docs` writes the end of _native.pyi from the uses of this.
#define COMMPOOL_FORWARD(name) Entry<commpool_##name>(#name)

PyMethodDef calls[] = {COMMPOOL_FORWARD(announce_exit),
                       COMMPOOL_FORWARD(session_claim),
                       COMMPOOL_FORWARD(session_create),
                       COMMPOOL_FORWARD(session_open),
                       COMMPOOL_FORWARD(session_attach),
                       COMMPOOL_FORWARD(session_draft),
                       COMMPOOL_FORWARD(session_join_draft),
                       COMMPOOL_FORWARD(session_fetch_with),
                       COMMPOOL_FORWARD(session_unlink),
                       COMMPOOL_FORWARD(group_add_communicator),
                       COMMPOOL_FORWARD(group_registration),
                       COMMPOOL_FORWARD(group_reserve),
                       COMMPOOL_FORWARD(group_mark_step),
                       COMMPOOL_FORWARD(group_trim),
                       COMMPOOL_FORWARD(group_unpin),
                       COMMPOOL_FORWARD(group_suspend),
                       COMMPOOL_FORWARD(group_resume),
                       COMMPOOL_FORWARD(group_claim),
                       COMMPOOL_FORWARD(group_allocator),
                       COMMPOOL_FORWARD(group_stats),
                       COMMPOOL_FORWARD(communicator_has_registrations),
                       COMMPOOL_FORWARD(communicator_deregister),
                       COMMPOOL_FORWARD(communicator_ended),
                       COMMPOOL_FORWARD(claim_resize),
                       COMMPOOL_FORWARD(claim_revoked),
                       COMMPOOL_FORWARD(region_allocator),
                       COMMPOOL_FORWARD(region_suspend),
                       COMMPOOL_FORWARD(region_resume),
                       COMMPOOL_FORWARD(region_cover),
                       COMMPOOL_FORWARD(region_trim),
                       COMMPOOL_FORWARD(region_changed),
                       COMMPOOL_FORWARD(region_next_chunk),
                       COMMPOOL_FORWARD(region_get_stats),
                       COMMPOOL_FORWARD(region_close),
                       COMMPOOL_FORWARD(turn_take),
                       COMMPOOL_FORWARD(turn_release),
                       COMMPOOL_FORWARD(turn_release_alone),
                       COMMPOOL_FORWARD(turn_resize),
                       COMMPOOL_FORWARD(turn_wanted),
                       COMMPOOL_FORWARD(sender_open),
                       COMMPOOL_FORWARD(sender_bucket_bytes),
                       COMMPOOL_FORWARD(sender_note_format),
                       COMMPOOL_FORWARD(sender_finish),
                       COMMPOOL_FORWARD(receiver_open_format),
                       Entry<CloseHandle>("close"),
                       Entry<Connect>("connect"),
                       Entry<OpenRegion>("region_open"),
                       Entry<RegionAllocate>("region_allocate"),
                       Entry<RegionSkip>("region_skip"),
                       Entry<OpenTurn>("turn_open"),
                       Entry<SenderNext>("sender_next"),
                       Entry<SenderPost>("sender_post"),
                       Entry<ReceiverNext>("receiver_next"),
                       {}};

}  // namespace

PyObject* ToPython(const commpool_allocator& functions) {
  return Py_BuildValue("KK", reinterpret_cast<std::uintptr_t>(functions.allocate),
                       reinterpret_cast<std::uintptr_t>(functions.free));
}

PyObject* ToPython(const commpool_registration_info& info) {
  return Py_BuildValue("iizz", static_cast<int>(info.registration), info.nccl_version,
                       info.local_obstacle, info.window_obstacle);
}

PyObject* ToPython(const commpool_region_stats& stats) {
  return Py_BuildValue(
      "KKKKKKKKddKNNKN", reinterpret_cast<std::uintptr_t>(stats.base), stats.address_bytes,
      stats.chunk_bytes, stats.size_bytes, stats.resident_bytes, stats.parked_bytes,
      stats.live_bytes, stats.segment_bytes, stats.wait_seconds, stats.copy_seconds,
      stats.copied_bytes, PyBool_FromLong(stats.suspended), PyBool_FromLong(stats.revoked),
      stats.unused_bytes, PyBool_FromLong(stats.lazy));
}

PyObject* ToPython(const commpool_stats& stats) {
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

bool AddCalls(PyObject* module) {
  return PyModule_AddFunctions(module, calls) == 0 &&
         PyModule_AddIntConstant(module, "max_note_bytes", COMMPOOL_MAX_NOTE_BYTES) == 0;
}

}  // namespace commpool::python
