// The sockets between the ranks of a simulated communicator. They have abstract names, so a rank
// that is killed leaves nothing behind, and its peers see it go.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/posix.h"
#include "tests/sim/driver/gpus.h"

namespace commpool::sim {

enum class Registered : std::uint8_t { kNo, kLocal, kWindow };

// Where a collective's input or output lies.
struct Placement {
  Registered registered = Registered::kNo;
  std::uint64_t window = 0;  // Windows are numbered in the order of their registration.
  std::uint64_t offset = 0;

  bool operator==(const Placement&) const = default;
};

// What the ranks of a collective must agree on.
struct Signature {
  enum class Kind : std::uint8_t { kAllGather, kReduceScatter, kAllReduce, kReduce, kBroadcast };

  Kind kind{};
  std::uint64_t count = 0;
  int type = 0;
  int reduction = 0;
  int root = 0;
  std::optional<double> factor;  // Of a pre-multiplied sum.

  bool operator==(const Signature&) const = default;
};

struct Message {
  enum class Kind : std::uint8_t {
    kHello,
    kSplit,
    kWindow,
    kInput,  // Of a collective.
    kDone,
    kSend,
    kReceive,  // The sender waits for a kSend.
    kMap,      // Registered memory, which the receiver keeps alive until kUnmap.
    kUnmap,
    kGoodbye,  // The sender destroys the communicator, or exits.
  };

  Kind kind{};
  int rank = 0;
  int color = 0;
  std::int64_t key = 0;  // Of a split, or of a registration.
  std::uint64_t window_bytes = 0;
  std::uint64_t allocation_bytes = 0;
  Signature signature;
  Placement input;
  Placement output;
};

// Blocks only while a socket is full, which the peer's helper thread soon mends.
class Mesh {
 public:
  struct Input {
    Message message;
    std::vector<std::byte> bytes;
  };

  // What has come from one rank and has not been used yet. A rank is its own peer too.
  struct Peer {
    Fd socket;
    bool gone = false;
    bool said_goodbye = false;
    std::deque<Message> splits;
    std::deque<Message> windows;
    std::deque<Input> inputs;
    std::deque<Input> sends;
    std::int64_t sends_awaited = 0;           // Its receives, less this rank's sends to it.
    std::map<std::int64_t, MemoryFd> mapped;  // Its registered memory.
    std::uint64_t collectives_done = 0;
  };

  Mesh(std::string name, int rank, int size);

  // Goes on connecting. Returns whether every rank is there.
  bool Connect();

  // To every rank, this one included. A rank that is gone misses it.
  void Broadcast(const Message& message, std::span<const std::byte> bytes = {});

  // To one rank, which may be this one.
  void Send(int rank, const Message& message, std::span<const std::byte> bytes = {});

  // Sends kMap to the other ranks.
  void Share(std::int64_t key, int fd);

  const std::string& name() const { return name_; }

  // The peers, with all that they have sent so far.
  std::vector<Peer>& Receive();

 private:
  std::string name_;
  int rank_;
  Fd listener_;
  std::vector<Fd> strangers_;  // Accepted, and yet to say who they are.
  std::vector<Peer> peers_;
};

}  // namespace commpool::sim
