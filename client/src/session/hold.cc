#include "client/src/session/hold.h"

#include "client/src/session/session.h"

namespace commpool::client {

Hold::~Hold() {
  if (*this) session_->Release({this, 1});
}

std::uint64_t Hold::lease_id() const {
  return *this ? static_cast<std::uint64_t>(session_->holds().Find(id_)) : 0;
}

Bytes Hold::size() const { return *this ? session_->holds().SizeOf(id_) : 0; }

bool Hold::revoked() const { return *this && session_->holds().IsRevoked(id_); }

void Hold::SetUnclean(bool unclean) const {
  if (*this) session_->holds().SetUnclean(id_, unclean);
}

void Claim::Grow(Bytes size, ClaimTerms terms, Seconds timeout) {
  if (size <= this->size()) return;
  if (*this) return session().Grow(*this, size, terms, timeout);
  terms.use = use_;
  Hold::operator=(session().Claim(pool_, size, label_, terms, timeout));
}

void Claim::NoteKept() const {
  if (*this) session().holds().Resize(id(), size(), {});
}

void Claim::Shrink(Bytes size, ClaimState state) noexcept {
  if (!*this) return;
  size = std::min(size, this->size());
  size > 0 ? session().Shrink(*this, size, state)
           : session().Release({static_cast<Hold*>(this), 1});
}

}  // namespace commpool::client
