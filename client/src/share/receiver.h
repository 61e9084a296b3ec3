// The reading side of a hand-off.
#pragma once

#include <array>
#include <string>

#include "client/src/share/named.h"
#include "client/src/share/pipe.h"
#include "common/mutex.h"

namespace commpool::client {

// The methods are documented in commpool.h. Not thread-safe, but its parcels may be released on any
// thread, and after it is gone.
class Receiver : public Resource {
 public:
  Receiver(const std::shared_ptr<Session>& session, std::string name, std::optional<int> gpu,
           std::uint32_t note_format, Seconds timeout);
  Receiver(const Receiver&) = delete;
  ~Receiver();

  // Null at the end.
  std::unique_ptr<View> Next(std::string_view& note);

 private:
  // What the receiver shares with its parcels.
  struct Progress {
    void Tell() COMMPOOL_REQUIRES(mutex);

    Mutex mutex;
    Pipe pipe;
    std::array<std::uint64_t, 2> taken COMMPOOL_GUARDED_BY(mutex){};
    std::array<std::uint64_t, 2> live COMMPOOL_GUARDED_BY(mutex){};
    std::array<std::uint64_t, 2> let_go COMMPOOL_GUARDED_BY(mutex){};
    bool untold COMMPOOL_GUARDED_BY(mutex) = false;
  };

  // Returns false if the hand-off closed its door first.
  bool Knock(const Deadline& deadline);
  // Returns nullopt if the sender has hung up.
  std::optional<Pipe::Received> Receive(Seconds limit, std::string_view awaited);
  bool HoldsBothBuckets() const;
  std::unique_ptr<View> Take(Bytes offset, Bytes size);

  const std::string name_;
  const std::uint32_t note_format_;
  const Seconds timeout_;
  std::shared_ptr<NamedSlab> slab_;  // Null once it has reached the end.
  const std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::vector<char> storage_ = std::vector<char>(kMaxPacketBytes);
  int sender_ = 0;
  Bytes bucket_ = 0;
  Bytes page_ = 0;
  bool read_only_ = false;
  std::array<Bytes, 2> filled_{};  // Up to where each bucket has its pages.
  bool broken_ = false;            // A parcel was lost here.
};

}  // namespace commpool::client
