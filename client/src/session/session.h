// The client's side of session.proto.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "client/src/session/hold.h"
#include "client/src/session/link.h"

namespace commpool::client {

struct Grant {
  Hold hold;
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
  std::uint64_t stamp = 0;
};

// Which version a reader waits for, and how it maps it. See OpenBuffer in session.proto.
struct FetchTerms {
  std::optional<std::int64_t> newer_than;
  std::uint64_t after = 0;
  bool keeps_mapping = false;
};

// A session with the daemon, and the thread that keeps it alive, through restarts too. A call that
// takes a timeout waits that long for the daemon as well; see Link::Call. Each of its holds keeps
// it alive, so a shared pointer must own it. Thread-safe.
class Session : public std::enable_shared_from_this<Session> {
 public:
  struct SlabOrder {
    Bytes size;
    Origin origin = Origin::kDaemon;
    std::span<Hold> trade;        // These end first, even if the new lease is refused.
    const Hold* claim = nullptr;  // This shrinks first.
  };

  // See ParkChunk in session.proto.
  struct ParkOrder {
    std::string gpu;
    Bytes size;
    GroupLabel label;
    const Hold* promise = nullptr;
    Seconds idle_wait{};
  };

  explicit Session(const std::filesystem::path& dir, Identity identity = {});
  ~Session();

  std::uint64_t daemon_id() const { return link_->daemon_id(); }
  HoldTable& holds() const { return link_->holds(); }

  PoolInfo OpenPool(const std::string& name, Seconds timeout = {});

  Grant Lease(const std::string& pool, const GroupLabel& group, const SlabOrder& order,
              Seconds timeout);
  void Deposit(const Hold& slab, int fd);
  void AnnounceRegistration(const Hold& slab, Mode mode,
                            std::span<const std::string> communicators);

  // For no room it holds nothing, except that a rank must still come, to make its gang whole.
  Hold Claim(const std::string& pool, Bytes size, const GroupLabel& group, const ClaimTerms& terms,
             Seconds timeout);
  // These two are for the class Claim. REQUIRES: no other thread is resizing the claim.
  void Grow(const Hold& claim, Bytes size, const ClaimTerms& terms, Seconds timeout);
  void Shrink(const Hold& claim, Bytes size, ClaimState state) noexcept;

  Grant Park(const ParkOrder& order, Seconds timeout);
  Link::Unwanted TakeUnwanted() { return link_->TakeUnwanted(); }
  void SayUnmapped(std::uint64_t connection, std::uint64_t slab) noexcept;
  // A daemon that does not answer at once is taken to have no waiters.
  Demand GetDemand(const std::string& pool, Bytes leaving) noexcept;
  bool heard_wanted() const { return link_->heard_wanted(); }
  // Waits until the daemon asks for lazy room, or the wait is interrupted.
  Demand AwaitDemand();

  // With no `ttl`, the slab is for a hand-off, which is published with its `door`. With a
  // `version`, it is a draft.
  Grant Create(const std::string& pool, const std::string& name, Bytes size,
               std::optional<Seconds> ttl, Seconds timeout,
               std::optional<std::int64_t> version = {});
  Grant Join(const std::string& pool, const std::string& name, LeaseId draft, Seconds timeout);
  void Publish(const Hold& slab, int door = -1, bool writable = false, Seconds timeout = {});
  Grant Open(const std::string& pool, const std::string& name, OpenMode mode, Seconds timeout,
             const FetchTerms& terms = {});
  // Empty once the hand-off takes no more readers.
  PrivateFd FetchDoor(const Hold& slab, Seconds timeout);
  void Unlink(const std::string& pool, const std::string& name);
  // Unlinks only this lease, and only if the daemon is there.
  void TryUnlink(const std::string& pool, const std::string& name, const Hold& slab) noexcept;

  // Lets the lease drain while it is still held. One that the daemon does not hear this of stays
  // active, and charged all the same.
  void Abandon(const Hold& slab) noexcept;

  // Ends them in one call, and leaves them empty. A daemon that is away hears of it when it is
  // back.
  void Release(std::span<Hold> holds) noexcept;

  bool reachable() const { return link_->connected(); }
  // Returns once it is, or throws kUnavailable.
  void AwaitDaemon(Seconds timeout);
  // Changes with each new connection.
  std::uint64_t connection() const { return link_->connection(); }

  // As Link::Report. Destroy the result before the session.
  ScopeGuard Report(Link::Reporter reporter) { return link_->Report(std::move(reporter)); }
  void ReportNow() noexcept { link_->BeatNow(); }

 private:
  // Its lease is 0 if there is none, or the daemon has lost it.
  static Commpool__V1__RoomSource Identify(const Hold* source);
  // A request that fails may have drawn on it too, after which it is only fit to be released.
  static void NoteDrawn(const Hold* source, Bytes size);
  // As Link::Forget.
  std::uint64_t Forget(std::span<Hold> holds, std::vector<SlabReturn>& to_send);
  Grant AskForName(auto& message, Seconds timeout);
  // Sends it with the id of the hold's lease, if the daemon is there and knows that.
  void TellOf(const Hold& hold, auto& message) noexcept;
  Grant Accept(const Link::Attempt& attempt, Reply reply, const std::string& pool,
               const GroupLabel& group, bool named);

  const ForkGuard fork_guard_;
  const std::shared_ptr<Link> link_;
  std::thread thread_;
};

}  // namespace commpool::client
