// What passes between the sender of a hand-off and one reader.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "client/src/base/process.h"
#include "client/src/base/timeouts.h"
#include "common/packet_socket.h"

namespace commpool::client {

// It crosses between processes byte for byte, so its layout and numbers never change.
struct Signal {
  enum class Kind : std::uint32_t {
    kNone = 0,     // Never sent.
    kKnock = 1,    // Through the door, with the reader's pipe. `first` is its note format.
    kWelcome = 2,  // `first` is the size of a bucket.
    kParcel = 3,   // `first` is its offset in the slab, `second` its size. Its note follows.
    kEnd = 4,
    kLetGo = 5,  // How many parcels of each bucket the reader is done with, since the start.
    kDone = 6,   // The reader has reached the end.
  };

  Kind kind;
  std::int32_t pid = 0;  // In a knock or a welcome, for errors.
  std::uint64_t first = 0;
  std::uint64_t second = 0;
};

// One end of a socket pair. A forked child does not keep it, so it closes when its process dies,
// and neither side needs the daemon to learn of that. Nothing here blocks.
class Pipe {
 public:
  struct Received {
    Signal signal;
    std::string_view note;  // Points into the caller's storage.
    PrivateFd fd;
  };

  static std::pair<Pipe, Pipe> NewPair();
  // Waits for one slice of a RunningTimeout at most, until a pipe can be read or `to_write`
  // written.
  static void Await(std::span<const Pipe* const> to_read, const Pipe* to_write = nullptr);

  explicit Pipe(PrivateFd socket = {}) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  Io Send(const Signal& signal, std::string_view note = {}, int fd = -1) const;
  // What is no Signal counts as kClosed.
  Io Receive(std::span<char> storage, Received& received) const;

 private:
  PrivateFd socket_;
};

}  // namespace commpool::client
