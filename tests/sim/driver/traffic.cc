#include "tests/sim/driver/traffic.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace commpool::sim {

Traffic::Traffic(Shares shares, double now, std::vector<Copy> copies)
    : shares_(shares), now_(now), copies_(std::move(copies)) {}

void Traffic::RunUntil(double time) {
  while (now_ < time) Step(time);
}

double Traffic::EndOf(std::uint64_t id) const {
  Traffic future = *this;
  while (future.Has(id)) future.Step(std::numeric_limits<double>::infinity());
  return future.now_;
}

bool Traffic::Has(std::uint64_t id) const {
  return std::ranges::binary_search(copies_, id, {}, &Copy::id);
}

void Traffic::Step(double limit) {
  std::map<std::pair<int, Route>, Copy*> moving;
  for (Copy& copy : copies_) {
    const std::pair lane(copy.gpu, copy.route);
    if (!moving.contains(lane) && !Has(copy.after)) moving[lane] = &copy;
  }
  const auto rate = [&](const Copy& copy) {
    const auto busy = [&](Route route) { return moving.contains({copy.gpu, route}); };
    if (copy.route == Route::kToGpu && busy(Route::kToHost)) return shares_.to_gpu;
    if (copy.route == Route::kToHost && busy(Route::kToGpu)) return shares_.to_host;
    return 1.0;
  };
  const auto end = [&](const Copy& copy) { return now_ + copy.seconds / rate(copy); };
  for (const auto& [lane, copy] : moving) limit = std::min(limit, end(*copy));
  for (const auto& [lane, copy] : moving) {
    copy->seconds = end(*copy) <= limit ? 0 : copy->seconds - (limit - now_) * rate(*copy);
  }
  now_ = limit;
  std::erase_if(copies_, [](const Copy& copy) { return copy.seconds <= 0; });
}

}  // namespace commpool::sim
