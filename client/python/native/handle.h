// The library's handles as capsules. Their classes are in Python.
#pragma once

#include <unistd.h>

#include <tuple>
#include <type_traits>

#include "client/python/native/native.h"

namespace commpool::python {

template <typename T>
struct Kind {
  const char* name;
  const char* if_closed;
  void (*end_waits)(T*);
  void (*destroy)(T*);
};

constexpr Kind<commpool_session> KindOf(const commpool_session* /*handle*/) {
  return {"session", "the session is closed", commpool_session_close, commpool_session_destroy};
}
constexpr Kind<commpool_claim> KindOf(const commpool_claim* /*handle*/) {
  return {"claim", "the claim has been released", commpool_claim_close, commpool_claim_release};
}
constexpr Kind<commpool_region> KindOf(const commpool_region* /*handle*/) {
  return {"region", "the region is closed", commpool_region_close, commpool_region_destroy};
}
constexpr Kind<commpool_turn> KindOf(const commpool_turn* /*handle*/) {
  return {"turn", "the turn is closed", commpool_turn_close, commpool_turn_destroy};
}
constexpr Kind<commpool_sender> KindOf(const commpool_sender* /*handle*/) {
  return {"sender", "the hand-off is closed", commpool_sender_close, commpool_sender_destroy};
}
constexpr Kind<commpool_receiver> KindOf(const commpool_receiver* /*handle*/) {
  return {"receiver", "the hand-off is closed", commpool_receiver_close, commpool_receiver_destroy};
}

template <typename T>
concept HasKind = requires(T* handle) { KindOf(handle); };

// What a capsule holds. Guarded by the GIL.
struct Handle {
  // Shared only with the calls in progress, so no Python object can put off its end. Null once
  // it is closed.
  std::shared_ptr<void> pointer;
  void (*end_waits)(void*) = nullptr;
  pid_t owner = ::getpid();

  // How many calls on handles this thread is inside. A handler or an exchange runs inside one.
  static inline thread_local int calls_here = 0;
};

template <HasKind T>
PyObject* NewCapsule(T* pointer) {
  static constexpr Kind<T> kKind = KindOf(static_cast<T*>(nullptr));
  auto handle = std::make_unique<Handle>();
  handle->pointer.reset(pointer, [](T* own) { Unlocked([&] { kKind.destroy(own); }); });
  handle->end_waits = [](void* own) { kKind.end_waits(static_cast<T*>(own)); };
  PyObject* capsule = PyCapsule_New(handle.get(), kKind.name, [](PyObject* self) {
    // At exit the memory that a claim stands for is still there. The daemon sees the death.
    if (Finalizing() && !std::is_same_v<T, commpool_session>) return;
    delete static_cast<Handle*>(PyCapsule_GetPointer(self, kKind.name));
  });
  if (capsule != nullptr) std::ignore = handle.release();
  return capsule;
}

}  // namespace commpool::python
