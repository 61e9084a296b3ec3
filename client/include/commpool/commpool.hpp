// commpool for C++: move-only owners over the C interface, whose header documents each call's
// outcomes and thread safety. Failures are thrown as commpool::Error. So is a call on an object
// that has been moved from, but for those that cannot fail, which find it empty.
//
//   commpool::Session session = commpool::Session::Connect();
//   commpool::Group group = session.OpenGroup({.name = "dp", .device = "cuda:0"});
//   commpool::Buffer buffer = group.Acquire(64 << 20, stream);
#ifndef COMMPOOL_COMMPOOL_HPP_
#define COMMPOOL_COMMPOOL_HPP_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "commpool/commpool.h"

namespace commpool {

using Seconds = std::chrono::duration<double>;
using Stats = commpool_stats;
using RegistrationInfo = commpool_registration_info;
using PlanEntry = commpool_plan_entry;
using RegionStats = commpool_region_stats;

class Error : public std::runtime_error {
 public:
  Error(commpool_status status, const char* message)
      : std::runtime_error(message), status_(status) {}

  commpool_status status() const { return status_; }

 private:
  commpool_status status_;
};

namespace detail {

inline void Check(commpool_status status) {
  if (status != COMMPOOL_OK) throw Error(status, commpool_last_error());
}

// Calls a function whose last parameter is its result, and returns that.
template <typename... Parameters, typename... Arguments>
auto Get(commpool_status (*function)(Parameters...), Arguments... arguments) {
  using Out = std::tuple_element_t<sizeof...(Arguments), std::tuple<Parameters...>>;
  std::remove_pointer_t<Out> result{};
  if constexpr (requires { result.struct_size; }) result.struct_size = sizeof result;
  Check(function(arguments..., &result));
  return result;
}

template <auto Destroy>
struct Deleter {
  void operator()(auto* handle) const { Destroy(handle); }
};

}  // namespace detail

// A range of a slab. The destructor releases it on the stream that it was acquired on.
class Buffer {
 public:
  Buffer() = default;

  explicit operator bool() const { return handle_ != nullptr; }
  void* data() const { return commpool_buffer_data(handle_.get()); }
  std::uint64_t size() const { return commpool_buffer_size(handle_.get()); }
  std::uint64_t slab() const { return commpool_buffer_slab(handle_.get()); }
  std::uint64_t offset() const { return commpool_buffer_offset(handle_.get()); }

  // Notes that the buffer is also used on `stream`.
  void RecordStream(void* stream) {
    detail::Check(commpool_buffer_record_stream(handle_.get(), stream));
  }

  // The same, and also makes `stream` wait for the work now on the buffer's own stream.
  void HandToStream(void* stream) {
    detail::Check(commpool_buffer_hand_to_stream(handle_.get(), stream));
  }

  // Says that the work now on `stream` is the buffer's last use, and follows all the others.
  void EndUse(void* stream) { detail::Check(commpool_buffer_end_use(handle_.get(), stream)); }

  bool revoked() const { return detail::Get(commpool_buffer_revoked, handle_.get()) != 0; }

  // These three are for a version. Other writers join a draft by the id of its lease.
  std::int64_t version() const {
    std::int64_t number = 0;
    detail::Check(commpool_buffer_version(handle_.get(), &number, nullptr));
    return number;
  }

  std::uint64_t lease_id() const {
    return detail::Get(commpool_buffer_version, handle_.get(), nullptr);
  }

  std::uint64_t stamp() const { return detail::Get(commpool_buffer_stamp, handle_.get()); }

  void Pin(const std::string& device) {
    detail::Check(commpool_buffer_pin(handle_.get(), device.c_str()));
  }

  // For a buffer from Session::Create or Session::Draft.
  void Publish(void* stream = nullptr) {
    detail::Check(commpool_buffer_publish(handle_.get(), stream));
  }

  // Both leave the Buffer empty. Releasing an empty one does nothing.
  void Release() noexcept { handle_.reset(); }
  void Release(void* stream) noexcept { commpool_buffer_release(handle_.release(), stream); }

 private:
  friend class Group;
  friend class Receiver;
  friend class Region;
  friend class Sender;
  friend class Session;

  struct Releaser {
    void* stream;
    void operator()(commpool_buffer* handle) const { commpool_buffer_release(handle, stream); }
  };

  Buffer(commpool_buffer* handle, void* stream) : handle_(handle, Releaser{stream}) {}

  std::unique_ptr<commpool_buffer, Releaser> handle_{nullptr, Releaser{nullptr}};
};

enum class Registration {
  kDefault = COMMPOOL_REGISTRATION_DEFAULT,
  kNone = COMMPOOL_REGISTRATION_NONE,
  kLocal = COMMPOOL_REGISTRATION_LOCAL,
  kSymmetric = COMMPOOL_REGISTRATION_SYMMETRIC,
};

// See commpool_exchange. It throws if the transport broke.
using Exchange =
    std::function<void(std::uint64_t round, std::span<const std::byte> mine,
                       std::span<std::byte> all, std::span<std::uint8_t> came, Seconds timeout)>;

// See commpool_group_options.
struct GroupOptions {
  std::string name{};
  std::string device = "cpu";
  std::string job{};
  int rank = 0;
  int size = 1;
  Registration registration = Registration::kDefault;
  bool check = false;
  bool poison = false;
  Exchange exchange{};
  void* exchange_communicator = nullptr;
  Seconds timeout{300};
};

// Room in a pool, until it is released or destroyed.
class Claim {
 public:
  Claim() = default;

  explicit operator bool() const { return handle_ != nullptr; }

  bool revoked() const { return detail::Get(commpool_claim_revoked, handle_.get()) != 0; }

  void Resize(std::uint64_t size, Seconds timeout = {}) {
    detail::Check(commpool_claim_resize(handle_.get(), size, timeout.count()));
  }

  // Ends a Resize() on another thread, and makes later ones fail.
  void Close() noexcept { commpool_claim_close(handle_.get()); }

  // Leaves the Claim empty. Releasing an empty one does nothing.
  void Release() noexcept { handle_.reset(); }

 private:
  friend class Group;
  friend class Session;

  explicit Claim(commpool_claim* handle) : handle_(handle) {}

  std::unique_ptr<commpool_claim, detail::Deleter<commpool_claim_release>> handle_;
};

// One rank's slabs on one device. Call Close() on every rank to deregister them. The destructor
// calls neither NCCL nor the other ranks, so it is safe while an exception unwinds.
class Group {
 public:
  // A group with no daemon and no memory, that only places buffers.
  static Group DryRun(std::uint64_t granularity) {
    return {std::make_unique<BoundExchange>(),
            detail::Get(commpool_group_open_dry_run, granularity)};
  }

  // `communicator` is an ncclComm_t.
  void AddCommunicator(void* communicator, const std::string& name) {
    detail::Check(commpool_group_add_communicator(handle_.get(), communicator, name.c_str()));
  }

  RegistrationInfo registration(void* communicator) const {
    return detail::Get(commpool_group_registration, handle_.get(), communicator);
  }

  void Reserve(std::uint64_t size, Seconds timeout = {}) {
    detail::Check(commpool_group_reserve(handle_.get(), size, timeout.count()));
  }

  [[nodiscard]] Buffer Acquire(std::uint64_t size, void* stream = nullptr, Seconds timeout = {}) {
    return {detail::Get(commpool_group_acquire, handle_.get(), size, stream, timeout.count()),
            stream};
  }

  void MarkStep() { detail::Check(commpool_group_mark_step(handle_.get())); }
  void Trim() { detail::Check(commpool_group_trim(handle_.get())); }
  void Unpin(void* stream) { detail::Check(commpool_group_unpin(handle_.get(), stream)); }
  void Suspend() { detail::Check(commpool_group_suspend(handle_.get())); }
  void Resume(Seconds timeout = {}) {
    detail::Check(commpool_group_resume(handle_.get(), timeout.count()));
  }

  [[nodiscard]] commpool::Claim Claim(std::uint64_t size, Seconds timeout = {}) {
    return commpool::Claim(detail::Get(commpool_group_claim, handle_.get(), size, timeout.count()));
  }

  void Rebind(Exchange exchange, void* exchange_communicator = nullptr) {
    const commpool_exchange call = exchange ? &BoundExchange::Call : nullptr;
    if (exchange && exchange_) exchange_->SetNext(std::move(exchange));
    detail::Check(
        commpool_group_rebind(handle_.get(), call, exchange_.get(), exchange_communicator));
  }

  void Close() { detail::Check(commpool_group_close(handle_.get())); }
  void Abandon() { detail::Check(commpool_group_abandon(handle_.get())); }

  commpool_allocator Allocator() { return detail::Get(commpool_group_allocator, handle_.get()); }

  Stats stats() const { return detail::Get(commpool_group_stats, handle_.get()); }

  std::vector<PlanEntry> plan() const {
    std::vector<PlanEntry> entries;
    std::size_t count = 0;
    do {
      entries.resize(count);
      detail::Check(commpool_group_plan(handle_.get(), entries.data(), entries.size(), &count));
    } while (count != entries.size());
    return entries;
  }

 private:
  friend class Session;

  // A call on another thread may still be using the exchange that Rebind() replaces. So the new one
  // takes over only at its own round 0.
  class BoundExchange {
   public:
    explicit BoundExchange(std::size_t ranks = 1) : ranks_(ranks) {}

    void SetNext(Exchange exchange) {
      auto next = std::make_shared<Exchange>(std::move(exchange));
      const std::lock_guard lock(mutex_);
      next_.swap(next);
    }

    static int Call(void* context, std::uint64_t round, const void* mine, std::size_t size,
                    void* all, std::uint8_t* came, double timeout) noexcept {
      auto& self = *static_cast<BoundExchange*>(context);
      try {
        const std::shared_ptr<Exchange> exchange = self.OfRound(round);
        (*exchange)(round, {static_cast<const std::byte*>(mine), size},
                    {static_cast<std::byte*>(all), size * self.ranks_}, {came, self.ranks_},
                    Seconds(timeout));
        return 0;
      } catch (...) {
        return 1;
      }
    }

   private:
    std::shared_ptr<Exchange> OfRound(std::uint64_t round) {
      std::shared_ptr<Exchange> old;  // Destroyed once the lock is free.
      const std::lock_guard lock(mutex_);
      if (round == 0) old = std::exchange(current_, next_);
      return current_;
    }

    const std::size_t ranks_;
    std::mutex mutex_;
    std::shared_ptr<Exchange> current_;
    std::shared_ptr<Exchange> next_;
  };

  Group(std::unique_ptr<BoundExchange> exchange, commpool_group* handle)
      : exchange_(std::move(exchange)), handle_(handle) {}

  std::unique_ptr<BoundExchange> exchange_;
  std::unique_ptr<commpool_group, detail::Deleter<commpool_group_destroy>> handle_;
};

// See commpool_region_options.
struct RegionOptions {
  std::string name{};
  std::string device = "cpu";
  std::string job{};
  bool keep = true;
  bool frozen = false;
};

// Addresses whose memory can go away and come back. The destructor closes it.
class Region {
 public:
  [[nodiscard]] Buffer Allocate(std::uint64_t size, void* stream = nullptr, Seconds timeout = {}) {
    return {detail::Get(commpool_region_allocate, handle_.get(), size, stream, timeout.count()),
            stream};
  }

  commpool_allocator Allocator() { return detail::Get(commpool_region_allocator, handle_.get()); }

  // `keep` overrides the option, this once.
  void Suspend(std::optional<bool> keep = std::nullopt, Seconds timeout = {}) {
    commpool_keep choice = COMMPOOL_KEEP_AS_OPENED;
    if (keep) choice = *keep ? COMMPOOL_KEEP_YES : COMMPOOL_KEEP_NO;
    detail::Check(commpool_region_suspend(handle_.get(), choice, timeout.count()));
  }

  void Resume(Seconds timeout = {}) {
    detail::Check(commpool_region_resume(handle_.get(), timeout.count()));
  }
  void Cover(bool covered) { detail::Check(commpool_region_cover(handle_.get(), covered)); }
  void Trim() { detail::Check(commpool_region_trim(handle_.get())); }
  void Skip(std::span<const commpool_span> spans) {
    detail::Check(commpool_region_skip(handle_.get(), spans.data(), spans.size()));
  }
  void Close() noexcept { commpool_region_close(handle_.get()); }

  RegionStats stats() const { return detail::Get(commpool_region_get_stats, handle_.get()); }

 private:
  friend class Session;

  explicit Region(commpool_region* handle) : handle_(handle) {}

  std::unique_ptr<commpool_region, detail::Deleter<commpool_region_destroy>> handle_;
};

// See commpool_turn_options. The groups must outlive the turn's last call.
struct TurnOptions {
  std::vector<Region*> regions{};
  std::vector<Group*> groups{};
  std::uint64_t extra = 0;
  std::string device = "cpu";
  std::string job{};
  int priority = 0;
  bool lazy = false;
  std::uint64_t size = 0;
  bool sole = false;
};

// All that a job needs in order to run. The destructor gives up only the extra room.
class Turn {
 public:
  void Take(Seconds timeout = {}) {
    detail::Check(commpool_turn_take(handle_.get(), timeout.count()));
  }
  void Release(Seconds timeout = {}) {
    detail::Check(commpool_turn_release(handle_.get(), timeout.count()));
  }
  void ReleaseAlone(Seconds timeout = {}) {
    detail::Check(commpool_turn_release_alone(handle_.get(), timeout.count()));
  }

  void Resize(std::uint64_t extra, std::uint64_t size = 0) {
    detail::Check(commpool_turn_resize(handle_.get(), extra, size));
  }

  bool wanted() const { return detail::Get(commpool_turn_wanted, handle_.get()) != 0; }

  // Ends a wait on another thread, and makes later calls fail.
  void Close() noexcept { commpool_turn_close(handle_.get()); }

 private:
  friend class Session;

  explicit Turn(commpool_turn* handle) : handle_(handle) {}

  std::unique_ptr<commpool_turn, detail::Deleter<commpool_turn_destroy>> handle_;
};

// One side of a hand-off. Destroying it before Finish() is an error for the readers.
class Sender {
 public:
  std::uint64_t bucket_bytes() const { return commpool_sender_bucket_bytes(handle_.get()); }

  // Room for a parcel that is to be filled on `stream`.
  [[nodiscard]] Buffer Next(std::uint64_t least, void* stream = nullptr) {
    return {detail::Get(commpool_sender_next, handle_.get(), least), stream};
  }

  void Post(Buffer room, std::uint64_t size, std::string_view note = {}) {
    detail::Check(commpool_sender_post(handle_.get(), room.handle_.get(), size, note.data(),
                                       note.size(), room.handle_.get_deleter().stream));
  }

  void Finish() { detail::Check(commpool_sender_finish(handle_.get())); }

  // Ends a wait on another thread, and makes later calls fail.
  void Close() noexcept { commpool_sender_close(handle_.get()); }

 private:
  friend class Session;

  explicit Sender(commpool_sender* handle) : handle_(handle) {}

  std::unique_ptr<commpool_sender, detail::Deleter<commpool_sender_destroy>> handle_;
};

struct Parcel {
  Buffer buffer;
  std::string note;
};

// The other side. Destroying it before Next() has returned nullopt is an error for the sender.
class Receiver {
 public:
  // A parcel that is to be read on `stream`, or nullopt at the end.
  [[nodiscard]] std::optional<Parcel> Next(void* stream = nullptr) {
    commpool_buffer* parcel = nullptr;
    const void* note = nullptr;
    std::size_t size = 0;
    detail::Check(commpool_receiver_next(handle_.get(), &parcel, &note, &size));
    if (parcel == nullptr) return std::nullopt;
    return Parcel{{parcel, stream}, {static_cast<const char*>(note), size}};
  }

  // Ends a wait on another thread, and makes later calls fail.
  void Close() noexcept { commpool_receiver_close(handle_.get()); }

 private:
  friend class Session;

  explicit Receiver(commpool_receiver* handle) : handle_(handle) {}

  std::unique_ptr<commpool_receiver, detail::Deleter<commpool_receiver_destroy>> handle_;
};

// See commpool_sender_open.
struct SendOptions {
  std::string device = "cpu";
  int readers = 1;
  std::uint64_t bucket_bytes = 0;
  Seconds timeout{60};
};

// A connection to the daemon. What is made from it may outlive it.
class Session {
 public:
  // An empty `dir` means $COMMPOOL_DIR, then /run/commpool.
  static Session Connect(const std::string& dir = {}) { return ConnectAs(dir, std::nullopt); }

  // With no namespace or job, those are $COMMPOOL_NAMESPACE and $COMMPOOL_JOB.
  static Session ConnectAs(const std::string& dir, const std::optional<std::string>& name_space,
                           const std::optional<std::string>& job = {}) {
    return Session(detail::Get(commpool_connect_as, dir.empty() ? nullptr : dir.c_str(),
                               name_space ? name_space->c_str() : nullptr,
                               job ? job->c_str() : nullptr));
  }

  Group OpenGroup(const GroupOptions& options) {
    auto exchange = std::make_unique<Group::BoundExchange>(static_cast<std::size_t>(options.size));
    exchange->SetNext(options.exchange);
    const commpool_group_options raw{
        .struct_size = sizeof raw,
        .name = options.name.c_str(),
        .device = options.device.c_str(),
        .job = options.job.c_str(),
        .rank = options.rank,
        .size = options.size,
        .registration = static_cast<commpool_registration>(options.registration),
        .check = options.check,
        .poison = options.poison,
        .exchange = options.exchange ? &Group::BoundExchange::Call : nullptr,
        .exchange_context = exchange.get(),
        .exchange_communicator = options.exchange_communicator,
        .timeout = options.timeout.count()};
    return {std::move(exchange), detail::Get(commpool_group_open, handle_.get(), &raw)};
  }

  [[nodiscard]] commpool::Claim Claim(std::uint64_t size, const std::string& device = "cpu",
                                      Seconds timeout = {}, const std::string& job = {}) {
    return commpool::Claim(detail::Get(commpool_session_claim, handle_.get(), device.c_str(), size,
                                       job.c_str(), timeout.count()));
  }

  Region OpenRegion(const RegionOptions& options) {
    const commpool_region_options raw{.struct_size = sizeof raw,
                                      .name = options.name.c_str(),
                                      .device = options.device.c_str(),
                                      .job = options.job.c_str(),
                                      .discard = !options.keep,
                                      .frozen = options.frozen};
    return Region(detail::Get(commpool_region_open, handle_.get(), &raw));
  }

  Turn OpenTurn(const TurnOptions& options) {
    std::vector<commpool_region*> regions;
    std::vector<commpool_group*> groups;
    regions.reserve(options.regions.size());
    groups.reserve(options.groups.size());
    for (Region* part : options.regions)
      regions.push_back(part != nullptr ? part->handle_.get() : nullptr);
    for (Group* part : options.groups)
      groups.push_back(part != nullptr ? part->handle_.get() : nullptr);
    const commpool_turn_options raw{.struct_size = sizeof raw,
                                    .regions = regions.data(),
                                    .region_count = regions.size(),
                                    .groups = groups.data(),
                                    .group_count = groups.size(),
                                    .extra = options.extra,
                                    .device = options.device.c_str(),
                                    .job = options.job.c_str(),
                                    .priority = options.priority,
                                    .lazy = options.lazy,
                                    .size = options.size,
                                    .sole = options.sole};
    return Turn(detail::Get(commpool_turn_open, handle_.get(), &raw));
  }

  // These buffers belong to the default stream: record any other that they are used on.

  [[nodiscard]] Buffer Create(const std::string& name, std::uint64_t size,
                              const std::string& device = "cpu", Seconds ttl = Seconds(60),
                              Seconds timeout = {}) {
    return {detail::Get(commpool_session_create, handle_.get(), device.c_str(), name.c_str(), size,
                        ttl.count(), timeout.count()),
            nullptr};
  }

  [[nodiscard]] Buffer Open(const std::string& name, const std::string& device = "cpu",
                            Seconds timeout = {}) {
    return Find(commpool_session_open, name, device, timeout);
  }

  [[nodiscard]] Buffer Attach(const std::string& name, const std::string& device = "cpu",
                              Seconds timeout = {}) {
    return Find(commpool_session_attach, name, device, timeout);
  }

  [[nodiscard]] Buffer Draft(const std::string& name, std::uint64_t size, std::int64_t version,
                             const std::string& device = "cpu", Seconds ttl = {},
                             Seconds timeout = {}) {
    return {detail::Get(commpool_session_draft, handle_.get(), device.c_str(), name.c_str(), size,
                        version, ttl.count(), timeout.count()),
            nullptr};
  }

  [[nodiscard]] Buffer JoinDraft(const std::string& name, std::uint64_t lease_id,
                                 const std::string& device = "cpu", Seconds timeout = {}) {
    return {detail::Get(commpool_session_join_draft, handle_.get(), device.c_str(), name.c_str(),
                        lease_id, timeout.count()),
            nullptr};
  }

  [[nodiscard]] Buffer Fetch(const std::string& name, const std::string& device = "cpu",
                             Seconds timeout = {}, std::optional<std::int64_t> newer_than = {},
                             std::uint64_t after = 0, bool pinnable = false) {
    return {
        detail::Get(commpool_session_fetch_with, handle_.get(), device.c_str(), name.c_str(),
                    newer_than ? &*newer_than : nullptr, after, pinnable ? 1 : 0, timeout.count()),
        nullptr};
  }

  void Unlink(const std::string& name, const std::string& device = "cpu") {
    detail::Check(commpool_session_unlink(handle_.get(), device.c_str(), name.c_str()));
  }

  Sender Send(const std::string& name, const SendOptions& options = {}) {
    return Sender(detail::Get(commpool_sender_open, handle_.get(), options.device.c_str(),
                              name.c_str(), options.readers, options.bucket_bytes,
                              options.timeout.count()));
  }

  Receiver Receive(const std::string& name, const std::string& device = "cpu",
                   Seconds timeout = Seconds(60)) {
    return Receiver(detail::Get(commpool_receiver_open, handle_.get(), device.c_str(), name.c_str(),
                                timeout.count()));
  }

  // Ends the waits of this object's calls on other threads, and makes later calls fail.
  void Close() noexcept { commpool_session_close(handle_.get()); }

 private:
  explicit Session(commpool_session* handle) : handle_(handle) {}

  Buffer Find(decltype(commpool_session_open)* call, const std::string& name,
              const std::string& device, Seconds timeout) {
    return {detail::Get(call, handle_.get(), device.c_str(), name.c_str(), timeout.count()),
            nullptr};
  }

  std::unique_ptr<commpool_session, detail::Deleter<commpool_session_destroy>> handle_;
};

}  // namespace commpool

#endif  // COMMPOOL_COMMPOOL_HPP_
