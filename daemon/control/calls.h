// What the calls of allocator.proto mean. Each runs on the loop, and throws Failure to refuse.
#pragma once

#include <string>

#include "daemon/control/call_table.h"
#include "daemon/engine/engine.h"

namespace commpool::daemon {

#define COMMPOOL_DECLARE(Call, Response)                      \
  void Call(Engine& engine, const v1::Call##Request& request, \
            std::type_identity_t<Response>& response);
COMMPOOL_EACH_CALL(COMMPOOL_DECLARE)
#undef COMMPOOL_DECLARE

// AcquireLease is answered later, so this is only its first half.
OperatorRequest FromProto(const Ledger& ledger, const v1::AcquireLeaseRequest& request,
                          const std::string& default_tenant);

}  // namespace commpool::daemon
