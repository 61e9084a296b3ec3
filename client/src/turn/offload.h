// Suspends regions, so that the next process can arrive while they leave.
#pragma once

#include <deque>
#include <map>
#include <span>

#include "client/src/region/region.h"

namespace commpool::client {

// One region's room in the host pool, for the chunks that it is about to park.
class HostRoom {
 public:
  explicit HostRoom(const Region::Access& region);

  // Makes sure of this much, in idle slabs first. A claim holds the rest, since it has no pages: a
  // process that resumes meanwhile may yet free slabs that are already pinned.
  void Secure(Bytes size);
  // What is not secured is expected back from the process that is resuming.
  std::shared_ptr<ParkingSpot> Next(const Deadline& deadline);

 private:
  std::shared_ptr<ParkingSpot> TakeIdle();

  const Region::Access& region_;
  const Session::ParkOrder order_;
  std::deque<std::shared_ptr<ParkingSpot>> spots_;
  Claim claim_;
  bool expects_idle_ = true;
};

// Host room comes first, and only then is the daemon told that the regions are leaving, since it
// promises their room to the next in line. Not thread-safe.
class Offload {
 public:
  // `keep` overrides each region's own setting. One that is partly suspended goes on as it began.
  Offload(std::span<const Region::Access* const> regions, std::optional<bool> keep,
          const Deadline& deadline);

  // Waits for host room, and changes nothing else. `beside` is what the caller will give up of each
  // pool between this and Run(). It calls `pause` between its tries, and the regions may be used
  // then.
  void Prepare(const std::map<std::string, Bytes>& beside, const std::function<void()>& pause);
  // If it throws, the regions may be suspended with some of their chunks still resident.
  void Run();

 private:
  struct Part {
    Part(const Region::Access& region, bool keep) : region(region), keep(keep), host(region) {}

    // A host region has nowhere to put the bytes that it keeps.
    bool stays() const { return keep && !region.config().gpu; }
    Bytes to_park() const { return keep && !stays() ? region.chunks().Count().only_resident : 0; }

    const Region::Access& region;
    const bool keep;
    HostRoom host;
  };

  void Secure(const std::string& pool, Bytes leaving);
  void Move();

  const Deadline deadline_;
  std::deque<Part> parts_;
};

}  // namespace commpool::client
