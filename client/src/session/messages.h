// What it takes to build session.proto's requests with protobuf-c.
#pragma once

#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "client/src/session/channel.h"
#include "client/src/session/lease.h"

namespace commpool::client {

// protobuf-c's messages only borrow their fields, and packing does not write to them.
inline char* Borrow(const std::string& text) { return const_cast<char*>(text.c_str()); }

inline ProtobufCBinaryData BorrowBytes(const std::string& text) {
  return {text.size(), reinterpret_cast<std::uint8_t*>(Borrow(text))};
}

inline std::uint64_t Milliseconds(Seconds duration) {
  return static_cast<std::uint64_t>(std::ceil(duration.count() * 1000));
}

inline Commpool__V1__GroupLabel Borrow(const GroupLabel& group) {
  Commpool__V1__GroupLabel label = COMMPOOL__V1__GROUP_LABEL__INIT;
  label.id = group.id;
  label.name = BorrowBytes(group.name);
  label.job = BorrowBytes(group.job);
  label.rank = group.rank;
  label.size = group.size;
  return label;
}

// A repeated field of messages.
template <typename Message>
class Repeated {
 public:
  void Add(const Message& message) { messages_.push_back(message); }

  // Valid until the next Add().
  void LendTo(Message**& items, std::size_t& count) {
    pointers_.clear();
    for (Message& message : messages_) pointers_.push_back(&message);
    items = pointers_.data();
    count = pointers_.size();
  }

 private:
  std::vector<Message> messages_;
  std::vector<Message*> pointers_;
};

// Of leases by the daemon's ids.
inline Repeated<Commpool__V1__SlabReturn> ToProto(std::span<const SlabReturn> slabs) {
  Repeated<Commpool__V1__SlabReturn> returns;
  for (const auto& [lease, unclean] : slabs) {
    Commpool__V1__SlabReturn slab = COMMPOOL__V1__SLAB_RETURN__INIT;
    slab.lease_id = static_cast<std::uint64_t>(lease);
    slab.unclean = unclean ? 1 : 0;
    returns.Add(slab);
  }
  return returns;
}

// Returns `result`, unless the reply is of another kind.
template <typename Result>
const Result& Expect(const Reply& reply, Commpool__V1__SessionReply__ResultCase kind,
                     const Result* result) {
  if (reply.message->result_case != kind) {
    throw Failure(Code::kUnavailable, "commpoold answered with the wrong kind of reply");
  }
  return *result;
}

}  // namespace commpool::client

// The `field` of `reply`. Throws if it has another.
#define COMMPOOL_RESULT(CASE, field, reply) \
  Expect(reply, COMMPOOL__V1__SESSION_REPLY__RESULT_##CASE, (reply).message->field)
