// What the files behind commpool.h share. They check the arguments, and turn exceptions into
// statuses.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <optional>
#include <string>

#include "client/src/base/gate.h"
#include "client/src/base/handle.h"
#include "client/src/session/session.h"
#include "commpool/commpool.h"

namespace commpool::client {
class KeptSlabs;
class Lender;
}  // namespace commpool::client

struct commpool_session : commpool::client::Resource {
  std::shared_ptr<commpool::client::Session> session;
  commpool::Mutex mutex;
  std::weak_ptr<commpool::client::KeptSlabs> kept COMMPOOL_GUARDED_BY(mutex);
  std::weak_ptr<commpool::client::Lender> lender COMMPOOL_GUARDED_BY(mutex);
  // The same as `kept`, from its first draft on. Until then they go with its last region.
  std::shared_ptr<commpool::client::KeptSlabs> kept_for_drafts COMMPOOL_GUARDED_BY(mutex);
};

struct commpool_claim : commpool::client::Resource {
  commpool::client::Claim claim;
  commpool::Mutex mutex;
  commpool::client::Gate gate{"the claim", commpool::client::Gate::kNever};
};

namespace commpool::client {

// Sets this thread's last error. Its first `cause_size` bytes are the cause.
commpool_status Fail(Code code, const char* message, std::size_t cause_size = SIZE_MAX);

commpool_status Guard(auto call) noexcept {
  try {
    call();
    return COMMPOOL_OK;
  } catch (const Failure& failure) {
    return Fail(failure.code(), failure.what(), failure.cause().size());
  } catch (const std::bad_alloc&) {
    return Fail(Code::kOutOfMemory, "this process is out of host memory");
  } catch (const std::exception& error) {
    return Fail(Code::kInternal, error.what());
  }
}

template <typename T>
T& Require(T* pointer, const char* name) {
  if (pointer == nullptr) throw Failure(Code::kInvalidArgument, name, " is NULL");
  return *pointer;
}

// Reads or writes a struct from an older or newer header, as far as both sides know it.
template <typename T>
std::size_t KnownSize(const T& value, const char* name) {
  if (value.struct_size < sizeof value.struct_size) {
    throw Failure(Code::kInvalidArgument, name, "->struct_size is not set");
  }
  return std::min(value.struct_size, sizeof value);
}

template <typename T>
T ReadStruct(const T& given, const char* name) {
  T value{};
  std::memcpy(&value, &given, KnownSize(given, name));
  return value;
}

template <typename T>
void WriteStruct(T value, T& out, const char* name) {
  value.struct_size = out.struct_size;
  std::memcpy(&out, &value, KnownSize(out, name));
}

// Guards `call(*object)`, whose waits end when the object is closed. `name` is the parameter's, and
// `what` the object's in a sentence.
commpool_status GuardOpen(auto* object, const char* name, const char* what, auto call) noexcept {
  return Guard([&] {
    Require(object, name).fork_guard.Check();
    const Closable closable(object->closed, what);
    Closable::Check();
    call(*object);
  });
}

// The same for a session, which `call` gets as a shared pointer.
commpool_status OnSession(commpool_session* session, auto call) noexcept {
  return GuardOpen(session, "session", "the session",
                   [&](commpool_session& handle) { call(handle.session); });
}

inline void Close(Resource* object) {
  if (object != nullptr) object->closed = true;
}

void Destroy(auto* object) {
  if (object != nullptr && object->fork_guard.IsHere() && !Exiting()) delete object;
}

std::shared_ptr<KeptSlabs> KeptSlabsOf(commpool_session& handle);

// Each throws if its argument is no good.
Seconds Timeout(double seconds, const char* what = "a timeout");
std::string Label(const char* text, const char* what);
// The GPU's ordinal, or nullopt for the host.
std::optional<int> ParseDevice(const char* name);

inline commpool_buffer* Wrap(Handle* handle) { return reinterpret_cast<commpool_buffer*>(handle); }

}  // namespace commpool::client
