// What the simulation charges in real time. costs.cc has the figures and their sources.
#pragma once

#include <cstddef>

namespace commpool::sim {

// Speeds are in bytes a second.
struct Costs {
  double to_gpu_speed;
  double to_host_speed;
  double both_ways_to_gpu_share;
  double both_ways_to_host_share;
  double pageable_to_gpu_share;
  double pageable_to_host_share;
  double first_pin_speed;
  double later_pin_speed;
  double within_gpu_speed;
  double between_gpus_speed;
  double create_seconds;
  double create_seconds_per_gib;
  double refused_create_seconds;
  double map_seconds;
  double map_seconds_per_gib;
  double set_access_seconds;
  double set_access_seconds_per_gib;
  double unmap_seconds;
  double unmap_seconds_per_gib;
  double release_seconds;
  double release_seconds_per_gib;
};

// The table's figures, except those that COMMPOOL_SIM_COSTS replaces. REQUIRES: the lock.
const Costs& TheCosts();

inline double InGib(std::size_t size) { return static_cast<double>(size) / 0x1p30; }

}  // namespace commpool::sim
