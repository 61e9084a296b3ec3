#include "client/src/session/calls.h"

#include <fcntl.h>

#include <algorithm>

#include "client/src/session/messages.h"

namespace commpool::client::calls {

PoolInfo OpenPool(Channel& channel, const std::string& name, Wait wait) {
  Commpool__V1__OpenPool open = COMMPOOL__V1__OPEN_POOL__INIT;
  open.pool = Borrow(name);
  const Reply reply = channel.Call(open.base, wait);
  const auto& access = COMMPOOL_RESULT(POOL, pool, reply);
  if (*access.device_node != '\0') {
    const PrivateFd node([&] {
      return Fd(CheckErrno(::open(access.device_node, O_RDWR | O_CLOEXEC | O_NOCTTY),
                           "cannot lease on ", name, " without opening ", access.device_node));
    });
    channel.Call(open.base, wait, node.get());
  }
  return {name, access.granularity_bytes, access.limit_bytes, access.taken_bytes};
}

LeaseId ClaimRoom(Channel& channel, const std::string& pool, Bytes size, const GroupLabel& group,
                  ClaimTerms terms, Wait wait, Commpool__V1__RoomSource* source) {
  Commpool__V1__GroupLabel label = Borrow(group);
  Commpool__V1__ClaimRoom claim = COMMPOOL__V1__CLAIM_ROOM__INIT;
  claim.pool = Borrow(pool);
  claim.size_bytes = size;
  claim.group = &label;
  claim.timeout_ms = terms.at_once ? 0 : Milliseconds(wait.timeout);
  claim.party_size = terms.gang.size;
  claim.party_ticket = terms.gang.ticket;
  claim.slab_bytes = terms.for_slab;
  claim.use = static_cast<Commpool__V1__ClaimUse>(terms.use);
  claim.priority = terms.priority;
  claim.parked_bytes = terms.parked;
  claim.source = source;
  const Reply reply = channel.Call(claim.base, wait);
  return LeaseId{COMMPOOL_RESULT(GRANT, grant, reply).lease_id};
}

void SetClaimSize(Channel& channel, LeaseId lease, Bytes size, bool leaving) {
  Commpool__V1__ResizeClaim resize = COMMPOOL__V1__RESIZE_CLAIM__INIT;
  resize.lease_id = static_cast<std::uint64_t>(lease);
  resize.size_bytes = size;
  resize.leaving = leaving ? 1 : 0;
  channel.Tell(resize.base);
}

void Deposit(Channel& channel, LeaseId lease, int fd) {
  Commpool__V1__DepositSlab deposit = COMMPOOL__V1__DEPOSIT_SLAB__INIT;
  deposit.lease_id = static_cast<std::uint64_t>(lease);
  channel.Call(deposit.base, {}, fd);
}

void Release(Channel& channel, std::span<const SlabReturn> slabs) {
  while (!slabs.empty()) {
    const std::size_t count = std::min(slabs.size(), kMaxReturnsInCall);
    auto returns = ToProto(slabs.first(count));
    slabs = slabs.subspan(count);
    Commpool__V1__ReleaseSlabs release = COMMPOOL__V1__RELEASE_SLABS__INIT;
    returns.LendTo(release.slabs, release.n_slabs);
    const std::optional<Reply> reply = channel.Tell(release.base);
    if (reply && reply->message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT_ERROR) {
      throw Failure(ToCode(reply->message->error->code), reply->message->error->message);
    }
  }
}

}  // namespace commpool::client::calls
