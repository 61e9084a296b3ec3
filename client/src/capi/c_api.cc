// The calls of commpool.h on the library, on sessions and on buffers.
#include "client/src/capi/c_api.h"

#include "client/src/base/full_device.h"
#include "client/src/base/warning.h"
#include "client/src/group/group.h"
#include "client/src/session/exit_notice.h"
#include "client/src/session/kept_slabs.h"
#include "common/number.h"
#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::client {
namespace {

constexpr double kMaxTimeout = 365.0 * 24 * 3600;

// Not a std::string, whose destructor would have run before a call from an exit handler.
thread_local char last_error[2048];
thread_local std::size_t last_cause_size = 0;

// Calls `of_group` or `of_other`, whichever the handle is. REQUIRES: it is not null.
auto Visit(const commpool_buffer* buffer, auto of_group, auto of_other) {
  auto* handle = reinterpret_cast<Handle*>(const_cast<commpool_buffer*>(buffer));
  return handle->group != nullptr ? of_group(*static_cast<Buffer*>(handle))
                                  : of_other(*static_cast<UngroupedBuffer*>(handle));
}

// Only a group orders its buffers' reuse. Any other buffer waits for each of its streams.
commpool_status OnStream(void (Group::*call)(Buffer&, void*), commpool_buffer* buffer,
                         void* stream) {
  return Guard([&] {
    Visit(
        &Require(buffer, "buffer"), [&](Buffer& b) { (b.group->*call)(b, stream); },
        [&](UngroupedBuffer& u) { u.RecordStream(stream); });
  });
}

}  // namespace

commpool_status Fail(Code code, const char* message, std::size_t cause_size) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  last_cause_size = std::min(cause_size, std::string_view(last_error).size());
  return static_cast<commpool_status>(code);
}

std::shared_ptr<KeptSlabs> KeptSlabsOf(commpool_session& handle) {
  const MutexLock lock(handle.mutex);
  std::shared_ptr<KeptSlabs> kept = handle.kept.lock();
  if (!kept) handle.kept = kept = std::make_shared<KeptSlabs>(handle.session);
  return kept;
}

Seconds Timeout(double seconds, const char* what) {
  if (seconds == std::numeric_limits<double>::infinity()) return Seconds(kMaxTimeout);
  if (!(seconds >= 0 && seconds <= kMaxTimeout)) {
    throw Failure(Code::kInvalidArgument, what,
                  " must be from 0 seconds to a year, or infinite, not ", seconds);
  }
  return Seconds(seconds);
}

std::string Label(const char* text, const char* what) {
  std::string label = text != nullptr ? text : "";
  if (label.size() > kMaxLabelBytes) {
    throw Failure(Code::kInvalidArgument, what, " has ", label.size(), " bytes: the most is ",
                  kMaxLabelBytes);
  }
  return label;
}

std::optional<int> ParseDevice(const char* name) {
  const std::string_view device = name != nullptr ? name : "cpu";
  if (device == "cpu" || device == "host") return std::nullopt;
  if (constexpr std::string_view kCuda = "cuda:"; device.starts_with(kCuda)) {
    if (const auto ordinal = ToNumber<int>(device.substr(kCuda.size()))) return ordinal;
  }
  throw Failure(Code::kInvalidArgument, "unknown device \"", device.substr(0, kMaxLabelBytes),
                "\": expected \"cpu\", or \"cuda:N\" with the GPU's ordinal");
}

// With C linkage, these are the header's functions although they stand in a namespace.
extern "C" {

const char* commpool_last_error() { return last_error; }

std::size_t commpool_last_error_cause_size() { return last_cause_size; }

const char* commpool_version() { return COMMPOOL_VERSION; }

void commpool_announce_exit() { ExitNotice::SendAll(); }

void commpool_set_warning_handler(commpool_warning_handler handler) { SetWarningHandler(handler); }

void commpool_set_interrupt_handler(commpool_interrupt_handler handler) {
  interrupt_handler = handler;
}

void commpool_set_full_device_handler(commpool_full_device_handler handler) {
  full_device_handler = handler;
}

commpool_status commpool_connect(const char* dir, commpool_session** session) {
  return commpool_connect_as(dir, nullptr, nullptr, session);
}

commpool_status commpool_connect_as(const char* dir, const char* name_space, const char* job,
                                    commpool_session** session) {
  return Guard([&] {
    commpool_session*& out = Require(session, "session");
    const auto setting = [](const char* given, const char* what, const char* variable) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never changes the environment.
      return given != nullptr ? Label(given, what) : Label(std::getenv(variable), variable);
    };
    Identity identity{setting(name_space, "the namespace", "COMMPOOL_NAMESPACE"),
                      setting(job, "the job's name", "COMMPOOL_JOB")};
    auto opened =
        std::make_shared<Session>(dir != nullptr ? dir : DefaultDir(), std::move(identity));
    out = new commpool_session{{}, std::move(opened)};
  });
}

void commpool_session_close(commpool_session* session) { Close(session); }

void commpool_session_destroy(commpool_session* session) { Destroy(session); }

void* commpool_buffer_data(const commpool_buffer* buffer) {
  const auto data = [](auto& either) { return either.data(); };
  return buffer != nullptr ? Visit(buffer, data, data) : nullptr;
}

uint64_t commpool_buffer_size(const commpool_buffer* buffer) {
  if (buffer == nullptr) return 0;
  return Visit(
      buffer, [](Buffer& b) { return b.allocation.size; },
      [](UngroupedBuffer& u) { return u.size(); });
}

uint64_t commpool_buffer_slab(const commpool_buffer* buffer) {
  if (buffer == nullptr) return 0;
  return static_cast<uint64_t>(Visit(
      buffer, [](Buffer& b) { return b.slab().id(); }, [](UngroupedBuffer&) { return SlabId{}; }));
}

uint64_t commpool_buffer_offset(const commpool_buffer* buffer) {
  if (buffer == nullptr) return 0;
  return Visit(
      buffer, [](Buffer& b) { return b.allocation.offset; },
      [](UngroupedBuffer& u) { return u.offset(); });
}

commpool_status commpool_buffer_revoked(const commpool_buffer* buffer, int32_t* revoked) {
  return Guard([&] {
    int32_t& out = Require(revoked, "revoked");
    out = Visit(
        &Require(buffer, "buffer"), [](Buffer& b) { return b.group->IsRevoked(b); },
        [](UngroupedBuffer& u) { return u.IsRevoked(); });
  });
}

commpool_status commpool_buffer_record_stream(commpool_buffer* buffer, void* stream) {
  return OnStream(&Group::RecordStream, buffer, stream);
}

commpool_status commpool_buffer_hand_to_stream(commpool_buffer* buffer, void* stream) {
  return OnStream(&Group::HandToStream, buffer, stream);
}

commpool_status commpool_buffer_end_use(commpool_buffer* buffer, void* stream) {
  return OnStream(&Group::EndUse, buffer, stream);
}

void commpool_buffer_release(commpool_buffer* buffer, void* stream) {
  if (buffer == nullptr) return;
  Visit(
      buffer, [&](Buffer& b) { b.group->Release(b, stream); },
      [&](UngroupedBuffer& u) { u.Release(stream); });
}

}  // extern "C"

}  // namespace commpool::client
