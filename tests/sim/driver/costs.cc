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

// The card is an H100 on PCIe 5. This project measured none of these figures: each is reported by
// another project, is from a datasheet, or is an assumption.
constexpr CostRow kCostTable[] = {
    // Pinned memory, one direction. Reported for an H200: 55.4 and 55.1 GB/s
    // (stas00/ml-engineering, network/README.md).
    COST(to_gpu_speed, 55e9),
    COST(to_host_speed, 55e9),

    // What a direction keeps while the other is busy. Reported to the GPU: 18.6 of 26.0 GB/s
    // (NVIDIA/nvbandwidth, README). That to the host is assumed to be the same. Other reports run
    // from under 0.5 (nvbandwidth issues 11 and 53) to about 0.9.
    COST(both_ways_to_gpu_share, 0.7),
    COST(both_ways_to_host_share, 0.7),

    // Pageable memory. Reported to the GPU: 9.7 of 51.5 GB/s (run-ai/runai-model-streamer issue
    // 161). That to the host is assumed to be the same: the one report, 1.4 of 12.6 GB/s (pytorch
    // PR 138018), is for the whole of torch.save.
    COST(pageable_to_gpu_share, 0.2),
    COST(pageable_to_host_share, 0.2),

    // Pages that exist. Reported for shared memory: 10 GB/s (vllm issue 51080).
    COST(later_pin_speed, 10e9),
    // Pages that must be made first, at a reported 3.1 GB/s (kvcache-ai/Mooncake PR 3939), and are
    // then pinned as above.
    COST(first_pin_speed, 2.4e9),

    // From NVIDIA's H100 SXM datasheet, so a real copy is somewhat slower. Its memory has 3.35
    // TB/s, and a copy both reads and writes. Its NVLink has 900 GB/s in the two directions
    // together.
    COST(within_gpu_speed, 1.675e12),
    COST(between_gpus_speed, 450e9),

    // Reported: 193 us for 2 MiB (ovg-project/kvcached, benchmarks/bench_vmm, on an A100), and 30
    // to 100 us for 64 MiB (pegainfer-project/kern PR 16). So size is taken not to matter.
    COST(create_seconds, 100e-6),
    COST(create_seconds_per_gib, 0),
    // An assumption: one trip to the kernel, like an unmap.
    COST(refused_create_seconds, 26e-6),

    // Reported for 2 MiB (kvcached). That size does not matter is an assumption.
    COST(map_seconds, 1.5e-6),
    COST(map_seconds_per_gib, 0),

    // The line through two reports: 36 us for 2 MiB (kvcached), and about 180 us for 64 MiB (kern).
    // That each device which gets access costs as much again is an assumption.
    COST(set_access_seconds, 31e-6),
    COST(set_access_seconds_per_gib, 2.4e-3),

    // Reported: 26 us to unmap 2 MiB (kvcached), and a few ms to unmap and release a GiB
    // (torch_memory_saver issue 111, on an L20). The assumptions are that a few is 3, and that the
    // two calls cost the same.
    COST(unmap_seconds, 26e-6),
    COST(unmap_seconds_per_gib, 1.5e-3),
    COST(release_seconds, 26e-6),
    COST(release_seconds_per_gib, 1.5e-3),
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
