// The client's side of session.proto.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "client/src/session/link.h"

namespace commpool::client {

struct Grant {
  LeaseId lease;
  // Empty for Origin::kClient, or if this process had no fd to spare.
  std::shared_ptr<const PrivateFd> fd;
  Bytes size = 0;
  Bytes length = 0;  // As its creator asked.
  bool read_only = false;
  // Of a slab that may stay mapped after its lease. The first names it on the connection of that
  // number.
  std::uint64_t slab = 0;
  std::uint64_t connection = 0;
  std::optional<std::int64_t> version;
  std::string warning;
};

// A session with the daemon, and the thread that keeps it alive, through restarts too. A call that
// takes a timeout waits that long for the daemon as well; see Link::Call. Thread-safe.
class Session {
 public:
  struct SlabOrder {
    Bytes size;
    Origin origin = Origin::kDaemon;
    std::span<const SlabReturn> trade;  // These end first, even if the new lease is refused.
    std::optional<LeaseId> claim;       // This shrinks first.
  };

  // See ParkChunk in session.proto.
  struct ParkOrder {
    std::string gpu;
    Bytes size;
    GroupLabel label;
    std::optional<LeaseId> claim;
    bool only_idle = false;
  };

  explicit Session(const std::filesystem::path& dir, Identity identity = {});
  ~Session();

  std::uint64_t daemon_id() const { return link_->daemon_id(); }

  PoolInfo OpenPool(const std::string& name, Seconds timeout = {});

  Grant Lease(const std::string& pool, const GroupLabel& group, const SlabOrder& order,
              Seconds timeout);
  void Deposit(LeaseId lease, int fd);
  void AnnounceRegistration(LeaseId lease, Mode mode, std::span<const std::string> communicators);

  LeaseId Claim(const std::string& pool, Bytes size, const GroupLabel& group, ClaimTerms terms,
                Seconds timeout);

  Bytes SizeOf(LeaseId claim) const { return link_->holds().at(claim).size; }
  // If it throws, the claim is as it was. REQUIRES: no other thread is resizing the claim.
  void Grow(LeaseId claim, Bytes size, RoomSource source, Seconds timeout);
  // As Release(). REQUIRES: the same, and `size` is from 1 to what the claim has.
  void Shrink(LeaseId claim, Bytes size, bool leaving) noexcept;

  // Nullopt only for an order of an idle slab.
  std::optional<Grant> Park(const ParkOrder& order, Seconds timeout);
  Link::Unwanted TakeUnwanted() { return link_->TakeUnwanted(); }
  void SayUnmapped(std::uint64_t connection, std::uint64_t slab) noexcept;
  // A daemon that does not answer at once is taken to have no waiters.
  Demand GetDemand(const std::string& pool, Bytes leaving) noexcept;

  // With no `ttl`, the slab is for a hand-off, which is published with its `door`. With a
  // `version`, it is a draft.
  Grant Create(const std::string& pool, const std::string& name, Bytes size,
               std::optional<Seconds> ttl, Seconds timeout,
               std::optional<std::int64_t> version = {});
  // `draft` is the daemon's id of it.
  Grant Join(const std::string& pool, const std::string& name, LeaseId draft, Seconds timeout);
  // The daemon's id. Nullopt if it has lost the lease.
  std::optional<LeaseId> IdOf(LeaseId lease) const { return link_->holds().Find(lease); }
  void Publish(LeaseId lease, int door = -1, bool writable = false, Seconds timeout = {});
  Grant Open(const std::string& pool, const std::string& name, OpenMode mode, Seconds timeout,
             std::optional<std::int64_t> newer_than = {});
  // Empty once the hand-off takes no more readers.
  PrivateFd FetchDoor(LeaseId lease, Seconds timeout);
  void Unlink(const std::string& pool, const std::string& name);
  // Unlinks only this lease, and only if the daemon is there.
  void TryUnlink(const std::string& pool, const std::string& name, LeaseId lease) noexcept;

  // Lets the lease drain while it is still held. One that the daemon does not hear this of stays
  // active, and charged all the same.
  void Abandon(LeaseId lease) noexcept;

  // A daemon that is away hears of it when it is back.
  void Release(std::span<const SlabReturn> slabs) noexcept;

  bool reachable() const { return link_->connected(); }
  // Returns once it is, or throws kUnavailable.
  void AwaitDaemon(Seconds timeout);
  // Changes with each new connection.
  std::uint64_t connection() const { return link_->connection(); }

  unsigned revocations() const { return link_->holds().revocations(); }
  bool IsRevoked(LeaseId lease) const { return link_->holds().IsRevoked(lease); }

  // As Link::Report. Destroy the result before the session.
  [[nodiscard]] std::shared_ptr<void> Report(Link::Reporter reporter) {
    return link_->Report(std::move(reporter));
  }
  void ReportNow() noexcept { link_->BeatNow(); }

 private:
  // Its lease is 0 if there is none, or the daemon has lost it.
  static Commpool__V1__RoomSource Identify(RoomSource source);
  // A request that fails may have drawn on it too, after which it is only fit to be released.
  static void NoteDrawn(RoomSource source, Bytes size);
  Grant Accept(const Link::Attempt& attempt, Reply reply, const std::string& pool,
               const GroupLabel& group, bool named);

  const std::shared_ptr<Link> link_;
  std::thread thread_;
};

}  // namespace commpool::client
