// The calls of commpool.h on regions and turns.
#include "client/src/capi/c_api.h"
#include "client/src/region/lender.h"
#include "client/src/share/named.h"
#include "client/src/turn/turn.h"

struct commpool_region : commpool::client::Resource {
  std::shared_ptr<commpool::client::Region> region;
};

namespace commpool::client {
namespace {

const std::shared_ptr<Region>& RegionOf(commpool_region* handle) {
  Require(handle, "region").fork_guard.Check();
  return handle->region;
}

Turn TurnOfOne(commpool_region* handle) {
  const std::shared_ptr<Region>& region = RegionOf(handle);
  return {region->source().session, {.regions = {region}}};
}

// Opens the part's pool for the turn's own session, which asks for the room.
void Include(Session& session, const Session* of_part, const std::string& pool) {
  if (of_part == nullptr || of_part->daemon_id() != session.daemon_id()) {
    throw Failure(Code::kInvalidArgument, "the parts of a turn must all be of one daemon");
  }
  session.OpenPool(pool);
}

template <typename Part>
std::span<Part* const> PartsOf(Part* const* parts, std::size_t count, const char* name) {
  if (count > 0) Require(parts, name);
  const std::span all(parts, count);
  if (std::set(all.begin(), all.end()).size() != count) {
    throw Failure(Code::kInvalidArgument, "a turn has one of its ", name, " twice");
  }
  return all;
}

void CheckRoom(Bytes extra, Bytes size) {
  if (extra > 0 && size > 0) {
    throw Failure(Code::kInvalidArgument,
                  "a turn has either a size, which counts its parts, or extra room beside them");
  }
  if (extra + size > 0 && size != kWholePool) CheckSize(extra + size);
}

// The offsets of some of a region's addresses.
Chunks::Span SpanOf(const Chunks& chunks, std::uint64_t address, Bytes size) {
  const Bytes offset = address - reinterpret_cast<std::uintptr_t>(chunks.data());
  const Bytes all = chunks.source().address_bytes;
  if (offset > all || size > all - offset) {
    throw Failure(Code::kInvalidArgument, "these addresses are not in region ",
                  chunks.source().label.name);
  }
  return {offset, size};
}

std::shared_ptr<Lender> LenderOf(commpool_session& handle) {
  const MutexLock lock(handle.mutex);
  std::shared_ptr<Lender> lender = handle.lender.lock();
  if (!lender) handle.lender = lender = std::make_shared<Lender>(handle.session);
  return lender;
}

TurnConfig ConfigOf(Session& session, const commpool_turn_options& given) {
  const commpool_turn_options options = ReadStruct(given, "options");
  session.AwaitDaemon({});
  TurnConfig config{.job = Label(options.job, "the job's name"),
                    .extra = options.extra,
                    .size = options.size,
                    .lazy = options.lazy != 0,
                    .sole = options.sole != 0,
                    .priority = options.priority};
  for (commpool_region* handle : PartsOf(options.regions, options.region_count, "regions")) {
    const Chunks::Source& source = config.regions.emplace_back(RegionOf(handle))->source();
    Include(session, source.session.get(), source.pool);
  }
  for (commpool_group* handle : PartsOf(options.groups, options.group_count, "groups")) {
    Group& group = Require(reinterpret_cast<Group*>(handle), "a group");
    Include(session, group.session().get(), group.pool().name);
    config.groups.push_back(&group);
  }
  CheckRoom(config.extra, config.size);
  if (config.extra > 0 || config.size > 0) {
    config.extra_pool = OpenPoolOf(session, ParseDevice(options.device), {});
  }
  return config;
}

// The C handle is the object itself.
commpool_status OnTurn(commpool_turn* turn, auto call) {
  return GuardOpen(reinterpret_cast<Turn*>(turn), "turn", "the turn", call);
}

}  // namespace

extern "C" {

commpool_status commpool_region_open(commpool_session* session,
                                     const commpool_region_options* options,
                                     commpool_region** region) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    commpool_region*& out = Require(region, "region");
    const commpool_region_options read = ReadStruct(Require(options, "options"), "options");
    RegionConfig config{.label = {.name = Label(read.name, "the region's name"),
                                  .job = Label(read.job, "the job's name")},
                        .gpu = ParseDevice(read.device),
                        .keep = read.discard == 0,
                        .frozen = read.frozen != 0,
                        .trimmed_by_caller = read.trimmed_by_caller != 0};
    if (config.label.name.empty()) throw Failure(Code::kInvalidArgument, "a region needs a name");
    auto opened =
        std::make_shared<Region>(own, KeptSlabsOf(*session), LenderOf(*session), std::move(config));
    out = new commpool_region{{}, std::move(opened)};
  });
}

commpool_status commpool_region_allocate(commpool_region* region, uint64_t size, void* stream,
                                         double timeout, commpool_buffer** buffer) {
  return Guard([&] {
    commpool_buffer*& out = Require(buffer, "buffer");
    out = Wrap(RegionOf(region)->NewBuffer(size, stream, Timeout(timeout)));
  });
}

commpool_status commpool_region_allocator(commpool_region* region, commpool_allocator* allocator) {
  return Guard([&] {
    commpool_allocator& out = Require(allocator, "allocator");
    out = RegionOf(region)->Allocator();
  });
}

commpool_status commpool_region_suspend(commpool_region* region, int32_t keep, double timeout) {
  return Guard([&] {
    if (keep < COMMPOOL_KEEP_AS_OPENED || keep > COMMPOOL_KEEP_NO) {
      throw Failure(Code::kInvalidArgument, "keep must be one of commpool_keep, not ", keep);
    }
    const std::optional<bool> chosen =
        keep == COMMPOOL_KEEP_AS_OPENED ? std::nullopt : std::optional(keep == COMMPOOL_KEEP_YES);
    TurnOfOne(region).Release(Turn::Ranks::kAlone, chosen, Timeout(timeout));
  });
}

commpool_status commpool_region_resume(commpool_region* region, double timeout) {
  return Guard([&] { TurnOfOne(region).Take(Timeout(timeout)); });
}

commpool_status commpool_region_cover(commpool_region* region, int32_t covered) {
  return Guard(
      [&] { RegionOf(region)->WithChunks([&](Chunks& chunks) { chunks.Cover(covered != 0); }); });
}

commpool_status commpool_region_trim(commpool_region* region) {
  return Guard([&] { RegionOf(region)->Trim(); });
}

commpool_status commpool_region_skip(commpool_region* region, const commpool_span* spans,
                                     size_t count) {
  return Guard([&] {
    if (count > 0) Require(spans, "spans");
    RegionOf(region)->WithChunks([&](Chunks& chunks) {
      std::vector<Chunks::Span> idle;
      for (const commpool_span& span : std::span(spans, count))
        idle.push_back(SpanOf(chunks, span.address, span.size));
      chunks.Skip(std::move(idle));
    });
  });
}

commpool_status commpool_region_changed(commpool_region* region, uint64_t address, uint64_t size) {
  return Guard([&] {
    RegionOf(region)->WithChunks(
        [&](Chunks& chunks) { chunks.NoteChanged(SpanOf(chunks, address, size).offset, size); });
  });
}

commpool_status commpool_region_next_chunk(commpool_region* region, uint64_t start,
                                           uint64_t* address) {
  return Guard([&] {
    std::uint64_t& out = Require(address, "address");
    RegionOf(region)->WithChunks([&](Chunks& chunks) {
      const Bytes offset = chunks.NextResident(SpanOf(chunks, start, 0).offset);
      const auto base = reinterpret_cast<std::uintptr_t>(chunks.data());
      out = offset < chunks.source().address_bytes ? base + offset : 0;
    });
  });
}

commpool_status commpool_region_get_stats(commpool_region* region, commpool_region_stats* stats) {
  return Guard([&] { WriteStruct(RegionOf(region)->Stats(), Require(stats, "stats"), "stats"); });
}

void commpool_region_close(commpool_region* region) {
  if (region != nullptr) region->region->Shut();
}

void commpool_region_destroy(commpool_region* region) {
  commpool_region_close(region);
  Destroy(region);
}

commpool_status commpool_turn_open(commpool_session* session, const commpool_turn_options* options,
                                   commpool_turn** turn) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    commpool_turn*& out = Require(turn, "turn");
    out = reinterpret_cast<commpool_turn*>(
        new Turn(own, ConfigOf(*own, Require(options, "options"))));
  });
}

commpool_status commpool_turn_take(commpool_turn* turn, double timeout) {
  return OnTurn(turn, [&](Turn& own) { own.Take(Timeout(timeout)); });
}

commpool_status commpool_turn_release(commpool_turn* turn, double timeout) {
  return OnTurn(turn, [&](Turn& own) {
    own.Release(Turn::Ranks::kTogether, std::nullopt, Timeout(timeout));
  });
}

commpool_status commpool_turn_release_alone(commpool_turn* turn, double timeout) {
  return OnTurn(
      turn, [&](Turn& own) { own.Release(Turn::Ranks::kAlone, std::nullopt, Timeout(timeout)); });
}

commpool_status commpool_turn_resize(commpool_turn* turn, uint64_t extra, uint64_t size) {
  return OnTurn(turn, [&](Turn& own) {
    CheckRoom(extra, size);
    own.Resize(extra, size);
  });
}

commpool_status commpool_turn_wanted(commpool_turn* turn, int32_t* wanted) {
  return OnTurn(turn, [&](const Turn& own) { Require(wanted, "wanted") = own.IsWanted() ? 1 : 0; });
}

void commpool_turn_close(commpool_turn* turn) { Close(reinterpret_cast<Turn*>(turn)); }

void commpool_turn_destroy(commpool_turn* turn) { Destroy(reinterpret_cast<Turn*>(turn)); }

}  // extern "C"

}  // namespace commpool::client
