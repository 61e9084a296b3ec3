// What the calls of allocator.proto mean. Each runs on the loop, and throws Failure to refuse.
#pragma once

#include <optional>
#include <string>

#include "commpool/v1/allocator.pb.h"
#include "daemon/engine.h"

namespace commpool::daemon {

void ListPools(Engine& engine, const v1::ListPoolsRequest& request,
               v1::ListPoolsResponse& response);
void ListLeases(Engine& engine, const v1::ListLeasesRequest& request,
                v1::ListLeasesResponse& response);
void GetLease(Engine& engine, const v1::GetLeaseRequest& request, v1::Lease& response);
void RenewLease(Engine& engine, const v1::RenewLeaseRequest& request, v1::Lease& response);
void ReleaseLease(Engine& engine, const v1::ReleaseLeaseRequest& request,
                  google::protobuf::Empty& response);
void RevokeLease(Engine& engine, const v1::RevokeLeaseRequest& request, v1::Lease& response);

// AcquireLease is answered later, so it comes in two halves.
OperatorRequest FromProto(const Ledger& ledger, const v1::AcquireLeaseRequest& request,
                          const std::string& default_tenant);
v1::Lease ToProto(const Ledger& ledger, const Lease& lease);

v1::Event ToProto(const Ledger& ledger, const Event& event);

// The pool that a request's `pool` filter names; nullopt, for every pool, if it is empty.
std::optional<PoolId> PoolFilter(const Ledger& ledger, const std::string& name);

}  // namespace commpool::daemon
