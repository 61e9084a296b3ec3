// commpool.h: checks the arguments, and turns exceptions into statuses.
#include <charconv>
#include <cstring>
#include <new>

#include "client/src/advice.h"
#include "client/src/group.h"
#include "common/packet_socket.h"
#include "common/paths.h"
#include "commpool/commpool.h"

struct commpool_session {
  commpool::client::Birthplace birthplace;
  std::shared_ptr<commpool::client::Session> session;
};

namespace commpool::client {
namespace {

constexpr double kMaxTimeout = 365.0 * 24 * 3600;
constexpr Seconds kDefaultLimit{300};

// Not a std::string, whose destructor would have run before a call from an exit handler.
thread_local char last_error[2048];

commpool_status Fail(Code code, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return static_cast<commpool_status>(code);
}

commpool_status Guard(auto call) noexcept {
  try {
    call();
    return COMMPOOL_OK;
  } catch (const Failure& failure) {
    return Fail(failure.code(), failure.what());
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

// The C handles are the objects themselves.
Group& Unwrap(commpool_group* group) { return Require(reinterpret_cast<Group*>(group), "group"); }
const Buffer& Unwrap(const commpool_buffer* buffer) {
  return *reinterpret_cast<const Buffer*>(buffer);
}

Seconds Timeout(double seconds) {
  if (!(seconds >= 0 && seconds <= kMaxTimeout)) {
    throw Failure(Code::kInvalidArgument, "a timeout must be from 0 seconds to a year, not ",
                  seconds);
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

std::optional<int> ParseDevice(std::string_view device) {
  if (device == "cpu") return std::nullopt;
  if (constexpr std::string_view kCuda = "cuda:"; device.starts_with(kCuda)) {
    int ordinal = 0;
    const char* end = device.data() + device.size();
    const auto parsed = std::from_chars(device.data() + kCuda.size(), end, ordinal);
    if (parsed.ec == std::errc() && parsed.ptr == end && ordinal >= 0) return ordinal;
  }
  throw Failure(Code::kInvalidArgument, "unknown device \"", device.substr(0, kMaxLabelBytes),
                "\": expected \"cpu\", or \"cuda:N\" with the GPU's ordinal");
}

// Reads or writes a struct from an older or newer header, as far as both sides know it.
template <typename T>
std::size_t KnownSize(const T& value, const char* name) {
  if (value.struct_size < sizeof value.struct_size) {
    throw Failure(Code::kInvalidArgument, name, "->struct_size is not set");
  }
  return std::min(value.struct_size, sizeof value);
}

Mode ModeOf(const commpool_group_options& options, bool gpu) {
  // Read as a number: a C caller can put any in an enum.
  std::underlying_type_t<commpool_registration> asked = 0;
  std::memcpy(&asked, &options.registration, sizeof asked);
  if (asked > COMMPOOL_REGISTRATION_SYMMETRIC) {
    throw Failure(Code::kInvalidArgument, "unknown registration mode ", asked);
  }
  if (asked == COMMPOOL_REGISTRATION_DEFAULT) return gpu ? Mode::kLocal : Mode::kNone;
  if (!gpu && asked != COMMPOOL_REGISTRATION_NONE) {
    throw Failure(Code::kInvalidArgument, "NCCL cannot register a host group's slabs");
  }
  return static_cast<Mode>(asked);
}

Exchange ExchangeOf(const commpool_group_options& options) {
  if (options.exchange == nullptr) return nullptr;
  return [call = options.exchange, context = options.exchange_context](
             std::uint64_t round, auto mine, auto all, auto came, Seconds limit) {
    if (call(context, round, mine.data(), mine.size(), all.data(), came.data(), limit.count()) !=
        0) {
      throw Failure(Code::kUnavailable, "the exchange with the other ranks broke");
    }
  };
}

GroupConfig ConfigOf(const commpool_group_options& given) {
  commpool_group_options options{};
  std::memcpy(&options, &given, KnownSize(given, "options"));
  GroupConfig config{.label = {.name = Label(options.name, "the group's name"),
                               .job = Label(options.job, "the job's name"),
                               .rank = options.rank,
                               .size = options.size == 0 ? 1 : options.size},
                     .gpu = ParseDevice(options.device != nullptr ? options.device : "cpu"),
                     .check = options.check != 0,
                     .poison = options.poison != 0,
                     .exchange = ExchangeOf(options),
                     .exchange_communicator = options.exchange_communicator,
                     .limit = options.timeout == 0 ? kDefaultLimit : Timeout(options.timeout)};
  config.mode = ModeOf(options, config.gpu.has_value());
  if (config.label.name.empty()) throw Failure(Code::kInvalidArgument, "a group needs a name");
  if (config.label.rank < 0 || config.label.rank >= config.label.size) {
    throw Failure(Code::kInvalidArgument, "there is no rank ", config.label.rank, " in a group of ",
                  config.label.size);
  }
  if (config.exchange_communicator != nullptr && (config.exchange || !config.gpu)) {
    throw Failure(Code::kInvalidArgument,
                  "exchange_communicator is for a GPU group that has no exchange callback");
  }
  return config;
}

}  // namespace

// With C linkage, these are the header's functions although they stand in a namespace.
extern "C" {

const char* commpool_last_error() { return last_error; }

const char* commpool_version() { return COMMPOOL_VERSION; }

void commpool_set_warning_handler(commpool_warning_handler handler) { SetWarningHandler(handler); }

commpool_status commpool_connect(const char* dir, commpool_session** session) {
  return Guard([&] {
    commpool_session*& out = Require(session, "session");
    auto opened = std::make_shared<Session>(dir != nullptr ? dir : DefaultDir());
    out = new commpool_session{.session = std::move(opened)};
  });
}

void commpool_session_destroy(commpool_session* session) {
  if (session != nullptr && session->birthplace.IsHere() && !Exiting()) delete session;
}

commpool_status commpool_group_open(commpool_session* session,
                                    const commpool_group_options* options, commpool_group** group) {
  return Guard([&] {
    commpool_group*& out = Require(group, "group");
    Require(session, "session").birthplace.Check();
    out = reinterpret_cast<commpool_group*>(
        new Group(session->session, ConfigOf(Require(options, "options"))));
  });
}

commpool_status commpool_group_open_dry_run(uint64_t granularity, commpool_group** group) {
  return Guard([&] {
    commpool_group*& out = Require(group, "group");
    if (granularity == 0 || granularity > kMaxSize || granularity % kAlignment != 0) {
      throw Failure(Code::kInvalidArgument, "a granularity must be a positive multiple of ",
                    kAlignment, ", not ", granularity);
    }
    out = reinterpret_cast<commpool_group*>(new Group(granularity));
  });
}

commpool_status commpool_group_add_communicator(commpool_group* group, void* communicator,
                                                const char* name) {
  return Guard([&] {
    if (communicator == nullptr) throw Failure(Code::kInvalidArgument, "communicator is NULL");
    Unwrap(group).AddCommunicator(communicator, Label(name, "the communicator's name"));
  });
}

commpool_status commpool_group_reserve(commpool_group* group, uint64_t size, double timeout) {
  return Guard([&] { Unwrap(group).Reserve(size, Timeout(timeout)); });
}

commpool_status commpool_group_acquire(commpool_group* group, uint64_t size, void* stream,
                                       double timeout, commpool_buffer** buffer) {
  return Guard([&] {
    commpool_buffer*& out = Require(buffer, "buffer");
    out =
        reinterpret_cast<commpool_buffer*>(&Unwrap(group).Acquire(size, stream, Timeout(timeout)));
  });
}

commpool_status commpool_group_mark_step(commpool_group* group) {
  return Guard([&] { Unwrap(group).MarkStep(); });
}

commpool_status commpool_group_trim(commpool_group* group) {
  return Guard([&] { Unwrap(group).Trim(); });
}

commpool_status commpool_group_unpin(commpool_group* group, void* stream) {
  return Guard([&] { Unwrap(group).Unpin(stream); });
}

commpool_status commpool_group_allocator(commpool_group* group, commpool_allocator* allocator) {
  return Guard([&] {
    commpool_allocator& out = Require(allocator, "allocator");
    out = Unwrap(group).Allocator();
  });
}

commpool_status commpool_group_close(commpool_group* group) {
  return Guard([&] { Unwrap(group).Close(/*deregister=*/true); });
}

commpool_status commpool_group_abandon(commpool_group* group) {
  return Guard([&] { Unwrap(group).Close(/*deregister=*/false); });
}

void commpool_group_destroy(commpool_group* group) {
  if (group != nullptr) reinterpret_cast<Group*>(group)->Destroy();
}

commpool_status commpool_group_stats(commpool_group* group, commpool_stats* stats) {
  return Guard([&] {
    const std::size_t size = KnownSize(Require(stats, "stats"), "stats");
    commpool_stats now = Unwrap(group).Stats();
    now.struct_size = stats->struct_size;
    std::memcpy(stats, &now, size);
  });
}

commpool_status commpool_group_plan(commpool_group* group, commpool_plan_entry* entries,
                                    size_t capacity, size_t* count) {
  return Guard([&] {
    if (capacity > 0) Require(entries, "entries");
    std::size_t& out = Require(count, "count");
    const std::vector<Plan::Entry> plan = Unwrap(group).PlanEntries();
    for (std::size_t i = 0; i < std::min(capacity, plan.size()); ++i) {
      const auto& [kind, offset, use] = plan[i];
      entries[i] = {kind, offset, use.size, use.acquired_at, use.released_at};
    }
    out = plan.size();
  });
}

void* commpool_buffer_data(const commpool_buffer* buffer) {
  return buffer != nullptr ? Unwrap(buffer).data() : nullptr;
}

uint64_t commpool_buffer_size(const commpool_buffer* buffer) {
  return buffer != nullptr ? Unwrap(buffer).ticket.size : 0;
}

uint64_t commpool_buffer_slab(const commpool_buffer* buffer) {
  return buffer != nullptr ? static_cast<uint64_t>(Unwrap(buffer).ticket.slab->id) : 0;
}

uint64_t commpool_buffer_offset(const commpool_buffer* buffer) {
  return buffer != nullptr ? Unwrap(buffer).ticket.offset : 0;
}

commpool_status commpool_buffer_record_stream(commpool_buffer* buffer, void* stream) {
  return Guard([&] {
    Buffer& live = Require(reinterpret_cast<Buffer*>(buffer), "buffer");
    live.group->RecordStream(live, stream);
  });
}

commpool_status commpool_buffer_hand_to_stream(commpool_buffer* buffer, void* stream) {
  return Guard([&] {
    Buffer& live = Require(reinterpret_cast<Buffer*>(buffer), "buffer");
    live.group->HandToStream(live, stream);
  });
}

void commpool_buffer_release(commpool_buffer* buffer, void* stream) {
  auto* live = reinterpret_cast<Buffer*>(buffer);
  if (live != nullptr) live->group->Release(*live, stream);
}

}  // extern "C"

}  // namespace commpool::client
