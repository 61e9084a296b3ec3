#include "client/src/session/calls.h"

#include <fcntl.h>

#include <algorithm>

#include "client/src/session/messages.h"

namespace commpool::client::calls {

PoolInfo OpenPool(Channel& channel, const std::string& name, Wait wait) {
  const auto open = COMMPOOL_MESSAGE(OpenPool, open_pool, .pool = Borrow(name));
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

Claimed ClaimRoom(Channel& channel, const std::string& pool, Bytes size, const GroupLabel& group,
                  ClaimTerms terms, Wait wait, Commpool__V1__RoomSource* source) {
  Commpool__V1__GroupLabel label = Borrow(group);
  const Departure from = terms.departure.value_or(Departure{});
  auto departure =
      COMMPOOL_MESSAGE(Departure, departure, .gpu = Borrow(from.gpu), .leaving_bytes = from.leaving,
                       .lead_bytes = from.lead, .asked = from.asked ? 1 : 0);
  const auto claim = COMMPOOL_MESSAGE(
      ClaimRoom, claim_room, .pool = Borrow(pool), .size_bytes = size, .group = &label,
      .timeout_ms = terms.at_once ? 0 : Milliseconds(wait.timeout),
      .party_size = static_cast<std::uint32_t>(terms.gang.size), .party_ticket = terms.gang.ticket,
      .slab_bytes = terms.for_slab, .use = static_cast<Commpool__V1__ClaimUse>(terms.use),
      .priority = terms.priority, .source = source, .parked_bytes = terms.parked,
      .departure = terms.departure ? &departure : nullptr,
      .n_lazy_region_ids = terms.lazy_regions.size(), .lazy_region_ids = terms.lazy_regions.data(),
      .whole = terms.whole ? 1 : 0, .sole = terms.sole ? 1 : 0);
  const Reply reply = channel.Call(claim.base, wait);
  if (reply.message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT__NOT_SET) return {};
  const auto& grant = COMMPOOL_RESULT(GRANT, grant, reply);
  return {LeaseId{grant.lease_id}, grant.size_bytes};
}

void SetClaimSize(Channel& channel, LeaseId lease, Bytes size, ClaimState state) {
  const auto resize = COMMPOOL_MESSAGE(
      ResizeClaim, resize_claim, .lease_id = static_cast<std::uint64_t>(lease), .size_bytes = size,
      .leaving = state.leaving > 0 ? 1 : 0, .staying_bytes = size - std::min(size, state.leaving),
      .lazy = state.lazy ? 1 : 0);
  channel.Tell(resize.base);
}

void Deposit(Channel& channel, LeaseId lease, int fd) {
  const auto deposit =
      COMMPOOL_MESSAGE(DepositSlab, deposit_slab, .lease_id = static_cast<std::uint64_t>(lease));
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
