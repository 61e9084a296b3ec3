// The calls of commpool.h on claims, named buffers, versions and hand-offs.
#include "client/src/base/full_device.h"
#include "client/src/base/warning.h"
#include "client/src/capi/c_api.h"
#include "client/src/share/named.h"
#include "client/src/share/receiver.h"
#include "client/src/share/sender.h"

namespace commpool::client {
namespace {

std::string Name(const char* name) {
  std::string label = Label(name, "the name");
  if (label.empty()) throw Failure(Code::kInvalidArgument, "a name cannot be empty");
  return label;
}

Seconds HandoffTimeout(double seconds) {
  if (seconds == 0) throw Failure(Code::kInvalidArgument, "a hand-off needs a timeout above 0");
  return Timeout(seconds);
}

View& ViewOf(commpool_buffer* buffer) {
  Handle& handle = Require(reinterpret_cast<Handle*>(buffer), "buffer");
  auto* view = handle.group == nullptr ? dynamic_cast<View*>(static_cast<UngroupedBuffer*>(&handle))
                                       : nullptr;
  if (view == nullptr) {
    throw Failure(Code::kInvalidArgument,
                  "a group's buffer cannot be shared, nor a region's: create a named one");
  }
  return *view;
}

enum class Purpose { kWhole, kFetch, kFetchToPin, kDraft, kJoin };

NamedSlab::Keeping KeepingOf(commpool_session& handle, std::string name) {
  std::shared_ptr<KeptSlabs> kept = KeptSlabsOf(handle);
  kept->StartWatching();
  const MutexLock lock(handle.mutex);
  handle.kept_for_drafts = kept;
  return {std::move(kept), std::move(name)};
}

// Opens the device's pool, and shows the whole of what `obtain` gets from it. One who fetches or
// joins a version may want only a slice, so no page is touched for them.
commpool_status Show(commpool_session* handle, const char* device, const char* name, Purpose use,
                     double timeout, commpool_buffer** buffer, auto obtain) {
  return OnSession(handle, [&](const std::shared_ptr<Session>& session) {
    commpool_buffer*& out = Require(buffer, "buffer");
    const std::optional<int> gpu = ParseDevice(device);
    const Deadline deadline(Timeout(timeout));
    const std::string pool = OpenPoolOf(*session, gpu, deadline.left()).name;
    NamedSlab::Keeping keeping;
    if (use != Purpose::kWhole && use != Purpose::kFetch)
      keeping = KeepingOf(*handle, pool + "/" + Name(name));
    Grant grant = obtain(*session, pool, deadline.left());
    auto slab = std::make_shared<NamedSlab>(gpu, grant, std::move(keeping));
    if ((use == Purpose::kWhole || use == Purpose::kDraft) && !slab->was_kept()) {
      slab->backing().Fill(0, grant.size);
    }
    if (!grant.warning.empty()) Warn(grant.warning.c_str());
    out = Wrap(new View(std::move(slab), 0, grant.length));
  });
}

commpool_status Open(commpool_session* session, const char* device, const char* name, OpenMode mode,
                     double timeout, commpool_buffer** buffer) {
  return Show(
      session, device, name, Purpose::kWhole, timeout, buffer,
      [&](Session& s, auto& pool, Seconds left) { return s.Open(pool, Name(name), mode, left); });
}

commpool_status Create(commpool_session* session, const char* device, const char* name, Bytes size,
                       std::optional<std::int64_t> version, double ttl, double timeout,
                       commpool_buffer** buffer) {
  const auto create = [&](Session& s, auto& pool, Seconds left) {
    CheckSize(size);
    return RetryIfDeviceFull([&] {
      return s.Create(pool, Name(name), size, Timeout(ttl, "a time to live"), left, version);
    });
  };
  return Show(session, device, name, version ? Purpose::kDraft : Purpose::kWhole, timeout, buffer,
              create);
}

// The C handles are the objects themselves.
commpool_status OnSender(commpool_sender* sender, auto call) {
  return GuardOpen(reinterpret_cast<Sender*>(sender), "sender", "the hand-off", call);
}

}  // namespace

extern "C" {

commpool_status commpool_session_claim(commpool_session* session, const char* device, uint64_t size,
                                       const char* job, double timeout, commpool_claim** claim) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    commpool_claim*& out = Require(claim, "claim");
    CheckSize(size);
    const GroupLabel label{.job = Label(job, "the job's name")};
    const Deadline deadline(Timeout(timeout));
    const PoolInfo pool = OpenPoolOf(*own, ParseDevice(device), deadline.left());
    out = new commpool_claim{{}, Claim(own->Claim(pool.name, size, label, {}, deadline.left()))};
  });
}

commpool_status commpool_claim_revoked(const commpool_claim* claim, int32_t* revoked) {
  return Guard([&] {
    int32_t& out = Require(revoked, "revoked");
    Require(claim, "claim").fork_guard.Check();
    out = claim->claim.revoked() ? 1 : 0;
  });
}

commpool_status commpool_claim_resize(commpool_claim* claim, uint64_t size, double timeout) {
  return GuardOpen(claim, "claim", "the claim", [&](commpool_claim& own) {
    CheckSize(size);
    const Seconds limit = Timeout(timeout);
    const ScopeGuard pass = own.gate.Pass(own.mutex, limit);
    size <= own.claim.size() ? own.claim.Shrink(size) : own.claim.Grow(size, {}, limit);
  });
}

void commpool_claim_close(commpool_claim* claim) { Close(claim); }

void commpool_claim_release(commpool_claim* claim) { Destroy(claim); }

commpool_status commpool_session_create(commpool_session* session, const char* device,
                                        const char* name, uint64_t size, double ttl, double timeout,
                                        commpool_buffer** buffer) {
  return Create(session, device, name, size, std::nullopt, ttl, timeout, buffer);
}

commpool_status commpool_session_draft(commpool_session* session, const char* device,
                                       const char* name, uint64_t size, int64_t version, double ttl,
                                       double timeout, commpool_buffer** buffer) {
  return Create(session, device, name, size, version, ttl, timeout, buffer);
}

commpool_status commpool_session_join_draft(commpool_session* session, const char* device,
                                            const char* name, uint64_t id, double timeout,
                                            commpool_buffer** buffer) {
  const auto join = [&](Session& s, auto& pool, Seconds left) {
    return s.Join(pool, Name(name), LeaseId{id}, left);
  };
  return Show(session, device, name, Purpose::kJoin, timeout, buffer, join);
}

commpool_status commpool_session_fetch(commpool_session* session, const char* device,
                                       const char* name, const int64_t* newer_than, double timeout,
                                       commpool_buffer** buffer) {
  return commpool_session_fetch_with(session, device, name, newer_than, 0, 0, timeout, buffer);
}

commpool_status commpool_session_fetch_with(commpool_session* session, const char* device,
                                            const char* name, const int64_t* newer_than,
                                            uint64_t after, int32_t pinnable, double timeout,
                                            commpool_buffer** buffer) {
  const FetchTerms terms{newer_than != nullptr ? std::optional(*newer_than) : std::nullopt, after,
                         pinnable != 0};
  const auto fetch = [&](Session& s, auto& pool, Seconds left) {
    return s.Open(pool, Name(name), OpenMode::kFetch, left, terms);
  };
  const Purpose use = terms.keeps_mapping ? Purpose::kFetchToPin : Purpose::kFetch;
  return Show(session, device, name, use, timeout, buffer, fetch);
}

commpool_status commpool_buffer_stamp(commpool_buffer* buffer, uint64_t* stamp) {
  return Guard([&] {
    const NamedSlab& slab = ViewOf(buffer).slab();
    if (!slab.version()) throw Failure(Code::kInvalidArgument, "the buffer is not a version");
    Require(stamp, "stamp") = slab.stamp();
  });
}

commpool_status commpool_buffer_pin(commpool_buffer* buffer, const char* device) {
  return Guard([&] {
    const std::optional<int> gpu = ParseDevice(device);
    if (!gpu) throw Failure(Code::kInvalidArgument, "memory is pinned for a GPU, such as cuda:0");
    ViewOf(buffer).slab().PinFor(*gpu);
  });
}

commpool_status commpool_buffer_version(commpool_buffer* buffer, int64_t* version, uint64_t* id) {
  return Guard([&] {
    const NamedSlab& slab = ViewOf(buffer).slab();
    const std::optional<std::int64_t> number = slab.version();
    if (!number) throw Failure(Code::kInvalidArgument, "the buffer is not a version");
    if (version != nullptr) *version = *number;
    if (id != nullptr) *id = slab.hold().lease_id();
  });
}

commpool_status commpool_buffer_publish(commpool_buffer* buffer, void* stream) {
  return Guard([&] {
    View& view = ViewOf(buffer);
    view.Finish(stream);
    view.slab().Publish();
  });
}

commpool_status commpool_session_open(commpool_session* session, const char* device,
                                      const char* name, double timeout, commpool_buffer** buffer) {
  return Open(session, device, name, OpenMode::kRead, timeout, buffer);
}

commpool_status commpool_session_attach(commpool_session* session, const char* device,
                                        const char* name, double timeout,
                                        commpool_buffer** buffer) {
  return Open(session, device, name, OpenMode::kAttach, timeout, buffer);
}

commpool_status commpool_session_unlink(commpool_session* session, const char* device,
                                        const char* name) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    own->Unlink(OpenPoolOf(*own, ParseDevice(device), {}).name, Name(name));
  });
}

commpool_status commpool_sender_open(commpool_session* session, const char* device,
                                     const char* name, int32_t readers, uint64_t bucket_bytes,
                                     double timeout, commpool_sender** sender) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    commpool_sender*& out = Require(sender, "sender");
    if (readers < 1 || readers > COMMPOOL_MAX_READERS) {
      throw Failure(Code::kInvalidArgument, "a hand-off has from 1 to ", COMMPOOL_MAX_READERS,
                    " readers, not ", readers);
    }
    if (bucket_bytes != 0) CheckSize(bucket_bytes);
    out = reinterpret_cast<commpool_sender*>(new Sender(
        own, {Name(name), ParseDevice(device), readers, bucket_bytes, HandoffTimeout(timeout)}));
  });
}

uint64_t commpool_sender_bucket_bytes(const commpool_sender* sender) {
  return sender != nullptr ? reinterpret_cast<const Sender*>(sender)->bucket_bytes() : 0;
}

uint32_t commpool_sender_note_format(const commpool_sender* sender) {
  return sender != nullptr ? reinterpret_cast<const Sender*>(sender)->note_format() : 0;
}

commpool_status commpool_sender_next(commpool_sender* sender, uint64_t least,
                                     commpool_buffer** room) {
  return OnSender(sender, [&](Sender& own) {
    commpool_buffer*& out = Require(room, "room");
    out = Wrap(own.Next(least).release());
  });
}

commpool_status commpool_sender_post(commpool_sender* sender, commpool_buffer* room, uint64_t size,
                                     const void* note, size_t note_size, void* stream) {
  return OnSender(sender, [&](Sender& own) {
    const auto* text = static_cast<const char*>(note);
    if (note_size > 0) Require(text, "note");
    own.Post(ViewOf(room), size, {text, note_size}, stream);
  });
}

commpool_status commpool_sender_finish(commpool_sender* sender) {
  return OnSender(sender, [](Sender& own) { own.Finish(); });
}

void commpool_sender_close(commpool_sender* sender) { Close(reinterpret_cast<Sender*>(sender)); }

void commpool_sender_destroy(commpool_sender* sender) {
  Destroy(reinterpret_cast<Sender*>(sender));
}

commpool_status commpool_receiver_open(commpool_session* session, const char* device,
                                       const char* name, double timeout,
                                       commpool_receiver** receiver) {
  return commpool_receiver_open_format(session, device, name, 0, timeout, receiver);
}

commpool_status commpool_receiver_open_format(commpool_session* session, const char* device,
                                              const char* name, uint32_t note_format,
                                              double timeout, commpool_receiver** receiver) {
  return OnSession(session, [&](const std::shared_ptr<Session>& own) {
    commpool_receiver*& out = Require(receiver, "receiver");
    out = reinterpret_cast<commpool_receiver*>(
        new Receiver(own, Name(name), ParseDevice(device), note_format, HandoffTimeout(timeout)));
  });
}

commpool_status commpool_receiver_next(commpool_receiver* receiver, commpool_buffer** parcel,
                                       const void** note, size_t* note_size) {
  auto* const object = reinterpret_cast<Receiver*>(receiver);
  return GuardOpen(object, "receiver", "the hand-off", [&](Receiver& own) {
    commpool_buffer*& out = Require(parcel, "parcel");
    Require(note, "note");
    Require(note_size, "note_size");
    std::string_view text;
    out = Wrap(own.Next(text).release());
    *note = text.data();
    *note_size = text.size();
  });
}

void commpool_receiver_close(commpool_receiver* receiver) {
  Close(reinterpret_cast<Receiver*>(receiver));
}

void commpool_receiver_destroy(commpool_receiver* receiver) {
  Destroy(reinterpret_cast<Receiver*>(receiver));
}

}  // extern "C"

}  // namespace commpool::client
