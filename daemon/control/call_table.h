// The calls of allocator.proto that are answered at once. Each takes a `v1::<Call>Request`.
#pragma once

#include "commpool/v1/allocator.pb.h"

#define COMMPOOL_EACH_CALL(X)              \
  X(GetDaemon, v1::Daemon)                 \
  X(ListPools, v1::ListPoolsResponse)      \
  X(ListCards, v1::ListCardsResponse)      \
  X(DrainPool, v1::Pool)                   \
  X(UndrainPool, v1::Pool)                 \
  X(ListLeases, v1::ListLeasesResponse)    \
  X(GetLease, v1::Lease)                   \
  X(RenewLease, v1::Lease)                 \
  X(ReleaseLease, google::protobuf::Empty) \
  X(RevokeLease, v1::Lease)                \
  X(ListWaiters, v1::ListWaitersResponse)  \
  X(ListGroups, v1::ListGroupsResponse)    \
  X(ListRegions, v1::ListRegionsResponse)  \
  X(ListHistory, v1::ListHistoryResponse)  \
  X(ListQuotas, v1::ListQuotasResponse)    \
  X(SetQuota, v1::Quota)                   \
  X(DeleteQuota, google::protobuf::Empty)  \
  X(ListShares, v1::ListSharesResponse)    \
  X(CreateShare, v1::Share)                \
  X(DeleteShare, google::protobuf::Empty)
