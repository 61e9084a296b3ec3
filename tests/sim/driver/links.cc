#include "tests/sim/driver/links.h"

#include <algorithm>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/costs.h"
#include "tests/sim/driver/machine_file.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

double SpeedOf(const Transfer& transfer) {
  const Costs& costs = TheCosts();
  switch (transfer.route) {
    case Route::kToGpu:
      return costs.to_gpu_speed * (transfer.pageable ? costs.pageable_to_gpu_share : 1);
    case Route::kToHost:
      return costs.to_host_speed * (transfer.pageable ? costs.pageable_to_host_share : 1);
    case Route::kBetweenGpus:
      return costs.between_gpus_speed;
    case Route::kWithinGpu:
      break;
  }
  return costs.within_gpu_speed;
}

// The machine's traffic as of now, which no other process can change meanwhile. The file's last
// record is no copy: it has the latest id, and the time at which the others were written.
class SharedTraffic {
 public:
  const Traffic& traffic() const { return traffic_; }

  std::uint64_t Add(const Transfer& transfer, std::uint64_t after, double seconds) {
    traffic_.Add({++last_id_, after, transfer.gpu, transfer.route, seconds});
    std::vector<Traffic::Copy> records = traffic_.copies();
    records.push_back({.id = last_id_, .seconds = traffic_.now()});
    file_.Write(records);
    return last_id_;
  }

 private:
  Traffic Load() {
    std::vector<Traffic::Copy> copies = file_.Read<Traffic::Copy>();
    double written_at = 0;
    if (!copies.empty()) {
      last_id_ = copies.back().id;
      written_at = copies.back().seconds;
      copies.pop_back();
    }
    Traffic traffic({TheCosts().both_ways_to_gpu_share, TheCosts().both_ways_to_host_share},
                    written_at, std::move(copies));
    traffic.RunUntil(Now());
    return traffic;
  }

  MachineFile file_{"traffic"};
  std::uint64_t last_id_ = 0;
  Traffic traffic_ = Load();
};

}  // namespace

Booking Book(const Transfer& transfer, const Booking& after) {
  const auto size = static_cast<std::int64_t>(transfer.size);
  if (transfer.route == Route::kToGpu) Counter("bytes_to_gpu") += size;
  if (transfer.route == Route::kToHost) Counter("bytes_to_host") += size;
  if (transfer.pageable) Counter("staged_bytes") += size;
  if (transfer.size < kLeastTimedBytes || Slowdown() == 0) return {};
  const double seconds = Slowdown() * static_cast<double>(size) / SpeedOf(transfer);
  SharedTraffic shared;
  return {shared.Add(transfer, after.id, seconds),
          std::max(shared.traffic().now(), after.earliest_end) + seconds};
}

bool HasEnded(Booking& booking) {
  if (booking.id == 0) return true;
  if (Now() >= booking.earliest_end) {
    const SharedTraffic shared;
    booking.earliest_end = shared.traffic().EndOf(booking.id);
    if (booking.earliest_end <= shared.traffic().now()) return true;
  }
  AskAgainAt(booking.earliest_end);
  return false;
}

}  // namespace commpool::sim
