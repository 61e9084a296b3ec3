// Random clients, operators, deaths, stalls, slab work and restarts, against the model.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace commpool::daemon {

// Runs at least `events` events and then ends everything, which must leave the ledger empty. Adds
// the kinds of thing that happened to `seen`. Throws std::logic_error, with the seed, at the first
// promise that is broken.
void Simulate(std::uint64_t seed, int events, std::set<std::string>& seen);

}  // namespace commpool::daemon
