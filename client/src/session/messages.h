// What it takes to build session.proto's requests with protobuf-c.
#pragma once

#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "client/src/session/channel.h"
#include "client/src/session/lease.h"

// A message with these fields, given in the order of session.proto. protobuf-c spells its type in
// two ways: COMMPOOL_MESSAGE(OpenPool, open_pool, .pool = Borrow(name)).
#define COMMPOOL_MESSAGE(Type, type, ...)                                                     \
  (Commpool__V1__##Type{.base = PROTOBUF_C_MESSAGE_INIT(&commpool__v1__##type##__descriptor), \
                        __VA_ARGS__})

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
  return COMMPOOL_MESSAGE(GroupLabel, group_label, .id = group.id, .name = BorrowBytes(group.name),
                          .job = BorrowBytes(group.job),
                          .rank = static_cast<std::uint32_t>(group.rank),
                          .size = static_cast<std::uint32_t>(group.size));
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
    returns.Add(COMMPOOL_MESSAGE(SlabReturn, slab_return,
                                 .lease_id = static_cast<std::uint64_t>(lease),
                                 .unclean = unclean ? 1 : 0));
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
