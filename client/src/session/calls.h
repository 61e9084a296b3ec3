// The calls of session.proto that both a session and its link make. Their ids are the daemon's.
#pragma once

#include <span>
#include <string>

#include "client/src/session/channel.h"
#include "client/src/session/lease.h"

namespace commpool::client::calls {

// Shows the daemon an fd of the device where it asks for one.
PoolInfo OpenPool(Channel& channel, const std::string& name, Wait wait);

struct Claimed {
  LeaseId lease{};  // 0 if the regions' lazy claims were enough.
  Bytes size = 0;
};

// `source` stands for that of the terms.
Claimed ClaimRoom(Channel& channel, const std::string& pool, Bytes size, const GroupLabel& group,
                  ClaimTerms terms, Wait wait, Commpool__V1__RoomSource* source = nullptr);

// Says how large a claim is now. As Release(), it does not wait long.
void SetClaimSize(Channel& channel, LeaseId lease, Bytes size, ClaimState state);

void Deposit(Channel& channel, LeaseId lease, int fd);

// Any number of them. It does not wait long for a daemon that is stopped, which reads them later.
void Release(Channel& channel, std::span<const SlabReturn> slabs);

}  // namespace commpool::client::calls
