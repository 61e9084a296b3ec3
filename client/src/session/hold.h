// The one owner of whatever this process holds in the daemon's ledger.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "client/src/session/lease.h"

namespace commpool::client {

class Session;

// One hold on a lease, or none. It ends when this is destroyed or assigned to, so unmap its slab
// first. The const methods are thread-safe.
class Hold {
 public:
  Hold() = default;
  Hold(std::shared_ptr<Session> session, HoldId id) : session_(std::move(session)), id_(id) {}
  Hold(Hold&& other) noexcept
      : session_(std::move(other.session_)), id_(std::exchange(other.id_, {})) {}
  Hold& operator=(Hold other) noexcept {
    std::swap(session_, other.session_);
    std::swap(id_, other.id_);
    return *this;
  }
  ~Hold();

  explicit operator bool() const { return id_ != HoldId{}; }
  Session& session() const { return *session_; }
  HoldId id() const { return id_; }
  // The daemon's id, as in a message. It is 0 if there is none, or the daemon has lost the lease.
  std::uint64_t lease_id() const;
  Bytes size() const;
  bool revoked() const;
  // Whether the daemon must not reuse the slab: see SlabReturn in session.proto.
  void SetUnclean(bool unclean) const;

 private:
  friend class Session;  // It ends several in one call.

  std::shared_ptr<Session> session_;
  HoldId id_{};
};

// A hold on room, whose size follows what its holder needs. It has a lease only from its first
// request until it is empty again, so that a process that needs nothing does not count as a holder.
class Claim : public Hold {
 public:
  Claim(std::shared_ptr<Session> session, std::string pool, GroupLabel label, ClaimUse use)
      : Hold(std::move(session), {}), pool_(std::move(pool)), label_(std::move(label)), use_(use) {}
  // One that has been granted. REQUIRES: it does not grow after it has been shrunk to 0.
  explicit Claim(Hold room) : Hold(std::move(room)) {}

  // Has at least `size` afterwards, or throws and is as it was.
  void Grow(Bytes size, ClaimTerms terms, Seconds timeout);
  // Has at most `size` afterwards.
  void Shrink(Bytes size, ClaimState state = {}) noexcept;
  // The daemon has ended its laziness, in granting a promise.
  void NoteKept() const;

 private:
  std::string pool_;
  GroupLabel label_;
  ClaimUse use_ = ClaimUse::kPlain;
};

}  // namespace commpool::client
