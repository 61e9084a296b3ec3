// What is on a GPU beside its leases.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

struct CardProcess {
  int pid = 0;
  Bytes used = 0;
  std::string command;
  std::uint32_t uid = 0;
  Duration age{};
};

// What the driver says of a card. The daemon is not among the processes: all it has are slabs.
struct CardReading {
  Bytes capacity = 0;  // Without what the driver keeps for itself.
  Bytes used = 0;
  std::vector<CardProcess> processes;
  std::string trouble;  // If not empty, why there are no processes.
};

// A reading, less the leases of the same instant. Where it is not known whether a byte is leased,
// it is taken to be, so none is counted twice.
class Card {
 public:
  // What the ledger knows of the card.
  struct Leased {
    void Add(const Lease& lease);

    std::map<int, Bytes> own;     // By pid: room, and the slabs that it made.
    std::map<int, Bytes> mapped;  // By pid: the slabs that another made.
    Bytes slabs = 0;              // Those that no maker holds, each once.
    Bytes all = 0;                // With idle slabs, and those that are being made.
    std::set<int> clients;
  };

  struct Occupant {
    CardProcess process;
    Bytes outside = 0;  // What it uses beyond its leases.
    // A client's context and NCCL buffers stay for as long as it lives. Two that take turns would
    // each wait for the other's for ever, so nobody waits for that much.
    bool overlooked = false;
  };

  Card() = default;
  Card(const CardReading& reading, const Leased& leased);

  Bytes capacity() const { return capacity_; }
  Bytes used() const { return used_; }
  const std::string& trouble() const { return trouble_; }
  // The most outside first.
  const std::vector<Occupant>& occupants() const { return occupants_; }
  // All that processes have outside any lease.
  Bytes outside() const { return outside_; }
  // What nobody waits for, but should not be leased either: contexts, memory whose owner is not
  // known, and some to spare. On a full card the driver cannot make a stream or load a kernel.
  Bytes headroom() const;
  // What neither a process nor a lease accounts for, if that is more than a context.
  Bytes unexplained() const { return unexplained_; }

  // What keeps these processes from having the whole card. Their own memory never does.
  Bytes InTheWayOf(std::span<const int> pids) const;
  // The part of that which is one process's.
  Bytes InTheWayFrom(int pid) const;
  // ". Outside any lease, pid 4121 (python) holds 6.0 GiB of the card's 8.0 GiB".
  std::string Describe(std::span<const int> pids) const;

 private:
  Bytes capacity_ = 0;
  Bytes used_ = 0;
  Bytes outside_ = 0;
  Bytes unexplained_ = 0;
  Bytes beyond_leases_ = 0;
  std::vector<Occupant> occupants_;
  std::string trouble_;
};

}  // namespace commpool::daemon
