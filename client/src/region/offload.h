// Gives up chunks of regions, so that the next process can arrive while they leave.
#pragma once

#include <span>

#include "client/src/region/region.h"

namespace commpool::client {

// What some regions give up of one pool. Host room comes first, and only then is the daemon told
// that they are leaving, since it promises their room to the next in line. Not thread-safe.
class Offload {
 public:
  static constexpr Bytes kAll = ~Bytes{0};

  struct Part {
    const Region::Access* region;
    bool keep;
  };

  // Chooses at least `amount`, and of that as little as possible that has to be copied. It is valid
  // for as long as the regions are this thread's.
  Offload(std::span<const Part> parts, const std::string& pool, Bytes amount);

  // The room that it needs on the host.
  Bytes parking() const { return parking_; }
  Bytes leaving() const { return leaving_; }
  // `beside` is what the caller gives up of the pool too.
  Departure DepartureWith(Bytes beside) const;

  // The steps, in order. Until Drop(), nothing is lost if the regions come back.

  // Makes the regions suspended, and tells the daemon. With `lazy` it can ask for more.
  void Begin(bool lazy, Seconds waited);
  // `returning` is how much of the host the process that arrives is expected to give back.
  void Copy(const Hold& promise, Bytes returning, const Deadline& deadline);
  void Drop() noexcept;

 private:
  struct Choice {
    Part part;
    std::vector<Bytes> to_park;
    std::vector<Bytes> to_vacate;
  };

  std::string pool_;
  std::vector<Choice> choices_;
  Bytes parking_ = 0;
  Bytes leaving_ = 0;
  Bytes lead_ = 0;
};

}  // namespace commpool::client
