// How the ranks of a group reach each other.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "client/src/base/timeouts.h"

namespace commpool::client {

class CudaDevice;

// See commpool_exchange. It throws if the transport broke.
using Exchange =
    std::function<void(std::uint64_t round, std::span<const std::byte> mine,
                       std::span<std::byte> all, std::span<std::uint8_t> came, Seconds limit)>;

// An exchange by all-gather on `communicator`, an ncclComm_t that nothing else uses: a rank that
// left the plan alone would otherwise pair its vote with a peer's gradients.
Exchange ExchangeOverNccl(const CudaDevice& device, void* communicator, int rank, int size);

}  // namespace commpool::client
