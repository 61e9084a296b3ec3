#include "tests/sim/driver/costs.h"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <string>
#include <string_view>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

struct CostRow {
  std::string_view name;
  double Costs::* field;
  double value;
};

#define COST(name, value) {#name, &Costs::name, value}

// "Measured" is on an H200 with PCIe 5, and is in tests/gpu/answers.json.
constexpr CostRow kCostTable[] = {
    // Pinned memory, one direction. Measured.
    COST(to_gpu_speed, 55e9),
    COST(to_host_speed, 55e9),

    // What a direction keeps while the other is busy. Hosts differ too much to go by one: the H200
    // kept 0.82 and 0.94, and some keep under 0.5 (NVIDIA/nvbandwidth, issues 11 and 53). This is
    // the example in that project's README: 18.6 of 26.0 GB/s.
    COST(both_ways_to_gpu_share, 0.7),
    COST(both_ways_to_host_share, 0.7),

    // Pageable memory, which also depends on the host. The H200 had 0.12 and 0.24. This is 9.7 of
    // 51.5 GB/s (run-ai/runai-model-streamer issue 161).
    COST(pageable_to_gpu_share, 0.2),
    COST(pageable_to_host_share, 0.2),

    // Shared pages that exist, and those that must be made first. Measured.
    COST(later_pin_speed, 7.2e9),
    COST(first_pin_speed, 1.9e9),

    // Measured.
    COST(within_gpu_speed, 2e12),
    // From NVIDIA's H100 SXM datasheet, whose NVLink has 900 GB/s in the two directions together.
    COST(between_gpus_speed, 450e9),

    // The lines through the measured medians for 2 and 256 MiB. That each device which gets access
    // costs as much again is an assumption.
    COST(create_seconds, 14e-6),
    COST(create_seconds_per_gib, 62e-6),
    COST(refused_create_seconds, 219e-6),  // For 256 MiB.
    COST(map_seconds, 9e-6),
    COST(map_seconds_per_gib, 16e-6),
    COST(set_access_seconds, 32e-6),
    COST(set_access_seconds_per_gib, 153e-6),
    COST(unmap_seconds, 28e-6),
    COST(unmap_seconds_per_gib, 69e-6),
    COST(release_seconds, 15e-6),
    COST(release_seconds_per_gib, 600e-6),
};

#undef COST

static_assert(std::size(kCostTable) * sizeof(double) == sizeof(Costs), "a cost has no row");

// `entry` is "name=value".
void Override(Costs& costs, std::string_view entry) {
  const std::string_view name = entry.substr(0, entry.find('='));
  const CostRow* row = std::ranges::find(kCostTable, name, &CostRow::name);
  if (row == std::end(kCostTable)) {
    std::string names;
    for (const CostRow& each : kCostTable) names += Cat(names.empty() ? "" : ", ", each.name);
    RejectSetting(Cat("COMMPOOL_SIM_COSTS has no cost \"", name, "\". The costs are ", names));
  }
  const std::string what = Cat(name, " in COMMPOOL_SIM_COSTS");
  const std::string_view text = entry.substr(std::min(name.size() + 1, entry.size()));
  const double value = name.ends_with("_speed") ? ParseSize(what, text) : ParseNumber(what, text);
  if (value == 0 && (name.ends_with("_speed") || name.ends_with("_share"))) {
    RejectSetting(Cat(what, " must be more than 0"));
  }
  costs.*row->field = value;
}

constexpr const char* kLinkSetting = "COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND";

struct ParsedCosts {
  explicit ParsedCosts(std::string_view overrides = {}, std::string_view link_speed = {})
      : text(overrides), link(link_speed) {
    for (const CostRow& row : kCostTable) costs.*row.field = row.value;
    if (!link.empty()) costs.to_gpu_speed = costs.to_host_speed = ParseSize(kLinkSetting, link);
    if (costs.to_gpu_speed == 0) RejectSetting(Cat(kLinkSetting, " must be more than 0"));
    std::istringstream list(text);
    for (std::string entry; std::getline(list, entry, ',');) Override(costs, entry);
  }

  std::string text;
  std::string link;
  Costs costs{};
};

}  // namespace

const Costs& TheCosts() {
  auto& parsed = Immortal<ParsedCosts>();
  const std::string_view text = Setting("COMMPOOL_SIM_COSTS");
  const std::string_view link = Setting(kLinkSetting);
  if (text != parsed.text || link != parsed.link) parsed = ParsedCosts(text, link);
  return parsed.costs;
}

}  // namespace commpool::sim
