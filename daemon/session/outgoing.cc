#include "daemon/session/outgoing.h"

#include "daemon/base/text.h"

namespace commpool::daemon {

int Outgoing::FindFd(Engine& engine, Fd& copy) const {
  if (attachment == Attachment::kNone) return -1;
  const Lease& found = engine.ledger().FindLease(lease);
  if (attachment == Attachment::kDoor) {
    const int door = engine.slabs().FindDoor(found.slab);
    if (door < 0) throw Failure(Code::kNotFound, "the hand-off takes no more readers");
    return door;
  }
  const int slab = engine.slabs().Find(found.slab);
  if (attachment == Attachment::kSlabToRead) copy = engine.device(found.pool).ForReading(slab);
  return copy ? copy.get() : slab;
}

Outgoing PlainReply(std::uint64_t id) {
  Outgoing message;
  message.reply.set_id(id);
  return message;
}

v1::SessionReply ErrorReply(std::uint64_t id, const Failure& failure) {
  v1::SessionReply reply;
  reply.set_id(id);
  reply.mutable_error()->set_code(static_cast<v1::ErrorCode>(failure.code()));
  reply.mutable_error()->set_message(Printable(failure.cause()));
  reply.mutable_error()->set_advice(std::string(failure.advice()));
  reply.mutable_error()->set_device_full(failure.device_full());
  return reply;
}

Outgoing GrantReply(std::uint64_t id, const Ledger& ledger, const Lease& lease, bool reader) {
  Outgoing message{.lease = lease.id};
  if (lease.has_slab) {
    message.attachment = reader ? Outgoing::Attachment::kSlabToRead : Outgoing::Attachment::kSlab;
  }
  message.reply.set_id(id);
  v1::Grant& grant = *message.reply.mutable_grant();
  grant.set_lease_id(Number(lease.id));
  grant.set_size_bytes(lease.size);
  grant.set_length_bytes(lease.length);
  grant.set_read_only(reader);
  if (ledger.pool(lease.pool).mappings().Has(lease.slab)) {
    grant.set_slab_id(Number(lease.slab));
  }
  if (lease.version) grant.mutable_version()->set_number(lease.version->number);
  grant.set_stamp(lease.stamp());
  return message;
}

}  // namespace commpool::daemon
