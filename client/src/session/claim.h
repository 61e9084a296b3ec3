// Room in a pool, whose size follows what its holder needs.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/src/session/session.h"

namespace commpool::client {

// It has a lease only from its first request until it is empty again, so that a process that needs
// nothing does not count as a holder. Not thread-safe.
class Claim {
 public:
  Claim(std::shared_ptr<Session> session, std::string pool, GroupLabel label, ClaimUse use)
      : session_(std::move(session)), pool_(std::move(pool)), label_(std::move(label)), use_(use) {}
  Claim(const Claim&) = delete;
  ~Claim() { Shrink(0); }

  Session& session() const { return *session_; }
  const std::string& pool() const { return pool_; }
  Bytes size() const { return hold_ ? session_->SizeOf(*hold_) : 0; }
  bool revoked() const { return hold_ && session_->IsRevoked(*hold_); }
  std::optional<LeaseId> hold() const { return hold_; }
  RoomSource AsSource() const { return hold_ ? RoomSource{session_.get(), *hold_} : RoomSource{}; }

  // Has `size` afterwards, or throws and is as it was. The terms, but for their source, apply only
  // if it has no lease yet.
  void Grow(Bytes size, ClaimTerms terms, Seconds timeout) {
    terms.use = use_;
    if (!hold_ && (size > 0 || terms.gang.size > 1)) {
      hold_ = session_->Claim(pool_, size, label_, terms, timeout);
    } else if (size > this->size()) {
      session_->Grow(*hold_, size, terms.source, timeout);
    }
  }

  // Has at most `size` afterwards. `leaving` is as in session.proto.
  void Shrink(Bytes size, bool leaving = false) noexcept {
    if (!hold_) return;
    size = std::min(size, this->size());
    if (size > 0) return session_->Shrink(*hold_, size, leaving);
    session_->Release({{{*std::exchange(hold_, std::nullopt), /*unclean=*/false}}});
  }

 private:
  const std::shared_ptr<Session> session_;
  const std::string pool_;
  const GroupLabel label_;
  const ClaimUse use_;
  std::optional<LeaseId> hold_;
};

}  // namespace commpool::client
