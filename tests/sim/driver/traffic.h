// The copies that are under way on a machine, and when each will end. This is only arithmetic: time
// is passed in, in seconds.
#pragma once

#include <cstdint>
#include <vector>

namespace commpool::sim {

enum class Route : int { kToGpu, kToHost, kWithinGpu, kBetweenGpus };

// Each card carries one copy at a time on each route: the oldest that does not wait for another.
// The two directions of its link to the host slow each other down while both are busy.
class Traffic {
 public:
  struct Copy {
    std::uint64_t id;     // Not 0, and larger than those of the copies before it.
    std::uint64_t after;  // It starts once this copy has ended.
    int gpu;
    Route route;
    double seconds;  // What is left of it, at full speed.
  };

  // What each direction keeps of its speed while the other is busy.
  struct Shares {
    double to_gpu;
    double to_host;
  };

  Traffic(Shares shares, double now, std::vector<Copy> copies = {});

  double now() const { return now_; }
  const std::vector<Copy>& copies() const { return copies_; }

  // Lets time pass, and forgets the copies that end.
  void RunUntil(double time);

  void Add(const Copy& copy) { copies_.push_back(copy); }

  // When the copy ends if no more are added, or now() if it has ended.
  double EndOf(std::uint64_t id) const;

 private:
  bool Has(std::uint64_t id) const;

  // Runs until a copy ends, or until `limit` if that is sooner.
  void Step(double limit);

  Shares shares_;
  double now_;
  std::vector<Copy> copies_;
};

}  // namespace commpool::sim
