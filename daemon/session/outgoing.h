// A reply on its way to a client.
#pragma once

#include <cstdint>

#include "commpool/v1/session.pb.h"
#include "daemon/engine/engine.h"

namespace commpool::daemon {

struct Outgoing {
  enum class Attachment { kNone, kSlab, kSlabToRead, kDoor };

  // The fd to attach, or -1. It is looked up only when the reply can be sent, since the lease may
  // end before that. `copy` owns it if it had to be made.
  int FindFd(Engine& engine, Fd& copy) const;

  v1::SessionReply reply;
  Attachment attachment = Attachment::kNone;
  LeaseId lease{};
};

// Success, with nothing to say.
Outgoing PlainReply(std::uint64_t id);
v1::SessionReply ErrorReply(std::uint64_t id, const Failure& failure);

// Answers a request for `lease`. A `reader` may not write to its slab.
Outgoing GrantReply(std::uint64_t id, const Ledger& ledger, const Lease& lease, bool reader);

}  // namespace commpool::daemon
