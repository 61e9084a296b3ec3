// Why a request for room is refused, or has to wait. These read, and change nothing.
#pragma once

#include <optional>
#include <string>

#include "daemon/ledger/context.h"
#include "daemon/ledger/queue.h"

namespace commpool::daemon {

// "cannot lease 2.0 GiB on host: ", and then `why`.
Failure CannotLease(const Context& context, const RoomRequest& request, const Failure& why);

// Why an operator's drain keeps these requests out, if it does.
std::optional<Failure> Shut(const Context& context, const Queue::Requests& requests);

// Why no wait could bring these requests their room, if that is so.
std::optional<Failure> Unsatisfiable(const Context& context, const Queue::Requests& requests);

// What else than waiting would make room for it: "raise the limit."
const char* Remedy(const Context& context, const Lease& request);

// "7.1 GiB of 8.0 GiB are held, most by job rollout (pid 4121, 6.0 GiB)".
// REQUIRES: the request is in the queue.
std::string Explain(const Context& context, const Queue& queue, const Lease& request);

Failure BrokenPromise();

}  // namespace commpool::daemon
