// What the calls of allocator.proto mean. Each runs on the loop, and throws Failure to refuse.
#pragma once

#include <string>

#include "commpool/v1/allocator.pb.h"
#include "daemon/engine/engine.h"

namespace commpool::daemon {

void GetDaemon(Engine& engine, const v1::GetDaemonRequest& request, v1::Daemon& response);
void ListPools(Engine& engine, const v1::ListPoolsRequest& request,
               v1::ListPoolsResponse& response);
void ListCards(Engine& engine, const v1::ListCardsRequest& request,
               v1::ListCardsResponse& response);
void DrainPool(Engine& engine, const v1::DrainPoolRequest& request, v1::Pool& response);
void UndrainPool(Engine& engine, const v1::UndrainPoolRequest& request, v1::Pool& response);
void ListLeases(Engine& engine, const v1::ListLeasesRequest& request,
                v1::ListLeasesResponse& response);
void GetLease(Engine& engine, const v1::GetLeaseRequest& request, v1::Lease& response);
void RenewLease(Engine& engine, const v1::RenewLeaseRequest& request, v1::Lease& response);
void ReleaseLease(Engine& engine, const v1::ReleaseLeaseRequest& request,
                  google::protobuf::Empty& response);
void RevokeLease(Engine& engine, const v1::RevokeLeaseRequest& request, v1::Lease& response);
void ListWaiters(Engine& engine, const v1::ListWaitersRequest& request,
                 v1::ListWaitersResponse& response);
void ListGroups(Engine& engine, const v1::ListGroupsRequest& request,
                v1::ListGroupsResponse& response);
void ListRegions(Engine& engine, const v1::ListRegionsRequest& request,
                 v1::ListRegionsResponse& response);
void ListHistory(Engine& engine, const v1::ListHistoryRequest& request,
                 v1::ListHistoryResponse& response);
void ListQuotas(Engine& engine, const v1::ListQuotasRequest& request,
                v1::ListQuotasResponse& response);
void SetQuota(Engine& engine, const v1::SetQuotaRequest& request, v1::Quota& response);
void DeleteQuota(Engine& engine, const v1::DeleteQuotaRequest& request,
                 google::protobuf::Empty& response);
void ListShares(Engine& engine, const v1::ListSharesRequest& request,
                v1::ListSharesResponse& response);
void CreateShare(Engine& engine, const v1::CreateShareRequest& request, v1::Share& response);
void DeleteShare(Engine& engine, const v1::DeleteShareRequest& request,
                 google::protobuf::Empty& response);

// AcquireLease is answered later, so this is only its first half.
OperatorRequest FromProto(const Ledger& ledger, const v1::AcquireLeaseRequest& request,
                          const std::string& default_tenant);

}  // namespace commpool::daemon
