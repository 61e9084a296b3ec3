// What pinning host memory costs.
#pragma once

#include <cstddef>

namespace commpool::sim {

// Charges the current call for pinning a range, more for the pages that do not exist yet. A real
// pin makes those. This one touches none, and instead notes for the whole machine which pages of
// shared memory have been pinned.
void ChargeForPinning(const void* data, std::size_t size);

// Whether the page at `data` is mapped with no right to write.
bool IsReadOnly(const void* data);

}  // namespace commpool::sim
