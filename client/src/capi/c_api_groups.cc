// The calls of commpool.h on groups and their communicators.
#include <cstring>

#include "client/src/capi/c_api.h"
#include "client/src/group/group.h"

namespace commpool::client {
namespace {

constexpr Seconds kDefaultLimit{300};

// The C handles are the objects themselves.
Group& Unwrap(commpool_group* group) { return Require(reinterpret_cast<Group*>(group), "group"); }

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

Exchange ExchangeOf(commpool_exchange call, void* context) {
  if (call == nullptr) return nullptr;
  return [call, context](std::uint64_t round, auto mine, auto all, auto came, Seconds limit) {
    if (call(context, round, mine.data(), mine.size(), all.data(), came.data(), limit.count()) !=
        0) {
      throw Failure(Code::kUnavailable, "the exchange with the other ranks broke");
    }
  };
}

GroupConfig ConfigOf(const commpool_group_options& given) {
  const commpool_group_options options = ReadStruct(given, "options");
  GroupConfig config{.label = {.name = Label(options.name, "the group's name"),
                               .job = Label(options.job, "the job's name"),
                               .rank = options.rank,
                               .size = options.size == 0 ? 1 : options.size},
                     .gpu = ParseDevice(options.device),
                     .check = options.check != 0,
                     .poison = options.poison != 0,
                     .transport = {ExchangeOf(options.exchange, options.exchange_context),
                                   options.exchange_communicator},
                     .limit = options.timeout == 0 ? kDefaultLimit : Timeout(options.timeout)};
  config.mode = ModeOf(options, config.gpu.has_value());
  if (config.label.name.empty()) throw Failure(Code::kInvalidArgument, "a group needs a name");
  if (config.label.rank < 0 || config.label.rank >= config.label.size) {
    throw Failure(Code::kInvalidArgument, "there is no rank ", config.label.rank, " in a group of ",
                  config.label.size);
  }
  return config;
}

}  // namespace

// With C linkage, these are the header's functions although they stand in a namespace.
extern "C" {

commpool_status commpool_group_open(commpool_session* session,
                                    const commpool_group_options* options, commpool_group** group) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    commpool_group*& out = Require(group, "group");
    out = reinterpret_cast<commpool_group*>(new Group(own, ConfigOf(Require(options, "options"))));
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

commpool_status commpool_group_registration(commpool_group* group, void* communicator,
                                            commpool_registration_info* info) {
  return Guard([&] {
    WriteStruct(Unwrap(group).DescribeRegistration(communicator), Require(info, "info"), "info");
  });
}

int32_t commpool_communicator_has_registrations(void* communicator) {
  const std::shared_ptr<Registrations> registrations = Registrations::Find(communicator);
  return registrations && !registrations->empty() ? 1 : 0;
}

commpool_status commpool_communicator_deregister(void* communicator, double timeout) {
  return Guard([&] {
    const Seconds limit = Timeout(timeout);
    if (const auto all = Registrations::Find(communicator)) all->DeregisterAll(limit);
  });
}

void commpool_communicator_ended(void* communicator) {
  Guard([&] {
    if (const auto all = Registrations::Find(communicator); all && !Exiting()) all->NoteEnded();
  });
}

commpool_status commpool_group_reserve(commpool_group* group, uint64_t size, double timeout) {
  return Guard([&] { Unwrap(group).Reserve(size, Timeout(timeout)); });
}

commpool_status commpool_group_acquire(commpool_group* group, uint64_t size, void* stream,
                                       double timeout, commpool_buffer** buffer) {
  return Guard([&] {
    commpool_buffer*& out = Require(buffer, "buffer");
    out = Wrap(&Unwrap(group).Acquire(size, stream, Timeout(timeout)));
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

commpool_status commpool_group_suspend(commpool_group* group) {
  return Guard([&] { Unwrap(group).Suspend(); });
}

commpool_status commpool_group_resume(commpool_group* group, double timeout) {
  return Guard([&] { Unwrap(group).Resume(Timeout(timeout)); });
}

commpool_status commpool_group_claim(commpool_group* group, uint64_t size, double timeout,
                                     commpool_claim** claim) {
  return Guard([&] {
    commpool_claim*& out = Require(claim, "claim");
    out = new commpool_claim{{}, Claim(Unwrap(group).Claim(size, Timeout(timeout)))};
  });
}

commpool_status commpool_group_rebind(commpool_group* group, commpool_exchange exchange,
                                      void* exchange_context, void* exchange_communicator) {
  return Guard([&] {
    Unwrap(group).Rebind({ExchangeOf(exchange, exchange_context), exchange_communicator});
  });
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
  return Guard([&] { WriteStruct(Unwrap(group).Stats(), Require(stats, "stats"), "stats"); });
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

}  // extern "C"

}  // namespace commpool::client
