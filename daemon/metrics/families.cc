#include "daemon/metrics/families.h"

#include <sys/resource.h>

#include <filesystem>
#include <limits>
#include <numeric>

#include "daemon/base/log.h"

namespace commpool::daemon {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

class Page {
 public:
  template <typename Value>
  void Gauge(const char* name, const char* help, Labels labels, Value value) {
    Add(name, help, MetricType::Gauge, std::move(labels)).gauge.value = static_cast<double>(value);
  }

  void Counter(const char* name, const char* help, Labels labels, std::uint64_t value) {
    Add(name, help, MetricType::Counter, std::move(labels)).counter.value =
        static_cast<double>(value);
  }

  void Histogram(const char* name, const char* help, Labels labels, const WaitTimes& waits) {
    auto& histogram = Add(name, help, MetricType::Histogram, std::move(labels)).histogram;
    histogram.sample_sum = waits.total_seconds;
    for (std::size_t i = 0; i < waits.counts.size(); ++i) {
      histogram.sample_count += waits.counts[i];
      const double bound = i < WaitTimes::kBounds.size() ? WaitTimes::kBounds[i]
                                                         : std::numeric_limits<double>::infinity();
      histogram.bucket.push_back({histogram.sample_count, bound});
    }
  }

  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  prometheus::ClientMetric& Add(const char* name, const char* help, MetricType type,
                                Labels labels) {
    auto family =
        std::ranges::find(families_, std::string_view(name), &prometheus::MetricFamily::name);
    if (family == families_.end()) family = families_.insert(family, {name, help, type, {}});
    family->metric.push_back({.label = std::move(labels)});
    return family->metric.back();
  }

  std::vector<prometheus::MetricFamily> families_;
};

double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

void AddHoldings(Page& page, const MetricsSnapshot::OfPool& pool) {
  const std::string& name = pool.spec.name;
  page.Gauge("commpool_pool_limit_bytes", "The most that the pool leases out.", {{"pool", name}},
             pool.spec.limit);
  const auto bytes = [&](const char* state, Bytes value) {
    page.Gauge("commpool_pool_bytes", "What counts against the pool's limit, by its state.",
               {{"pool", name}, {"state", state}}, value);
  };
  for (std::size_t i = 0; i < pool.bytes.size(); ++i) bytes(kStateNames[i], pool.bytes[i]);
  const Bytes granted = std::accumulate(pool.bytes.begin(), pool.bytes.end(), Bytes{0});
  bytes("creating", pool.usage.leased - granted);
  bytes("idle", pool.usage.idle);
  page.Gauge("commpool_pool_claimed_bytes", "The part of the leased bytes that is in claims.",
             {{"pool", name}}, pool.usage.claimed);
  page.Gauge("commpool_pool_parked_bytes", "The part that holds the contents of suspended regions.",
             {{"pool", name}}, pool.usage.parked);
  for (const auto& [state, count] :
       {std::pair("resident", pool.resident_regions), {"suspended", pool.suspended_regions}}) {
    page.Gauge("commpool_regions", "Regions.", {{"pool", name}, {"state", state}}, count);
  }

  constexpr std::array kPoolStates = {"open", "cordoned", "closed"};
  for (std::size_t i = 0; i < kPoolStates.size(); ++i) {
    page.Gauge("commpool_pool_state", "1 for the state that the pool is in.",
               {{"pool", name}, {"state", kPoolStates[i]}}, i == IndexOf(pool.state));
  }
  for (std::size_t kind = 0; kind < kKinds.size(); ++kind) {
    for (std::size_t state = 0; state < MetricsSnapshot::kStates; ++state) {
      page.Gauge("commpool_leases", "Leases.",
                 {{"pool", name}, {"kind", kKinds[kind].word}, {"state", kStateNames[state]}},
                 pool.leases[kind][state]);
    }
  }
  for (std::size_t i = 0; i < kReasonNames.size(); ++i) {
    const Labels labels = {{"pool", name}, {"reason", kReasonNames[i]}};
    page.Gauge("commpool_waiters", "Requests that are waiting.", labels, pool.waiters[i]);
    page.Gauge("commpool_oldest_wait_seconds", "How long the oldest of them has waited.", labels,
               Seconds(pool.oldest_wait[i]));
  }
}

void AddTally(Page& page, const std::string& pool, const Counters::OfPool& counters) {
  for (std::size_t i = 0; i < kKinds.size(); ++i) {
    page.Counter("commpool_grants_total", "Leases granted.",
                 {{"pool", pool}, {"kind", kKinds[i].word}}, counters.grants[i]);
  }
  for (std::size_t i = 0; i < kCodeNames.size(); ++i) {
    if (i == IndexOf(Code::kRankMismatch)) continue;  // It arises between clients only.
    page.Counter("commpool_refusals_total", "Requests for room or a name that got an error.",
                 {{"pool", pool}, {"cause", kCodeNames[i]}}, counters.refusals[i]);
  }
  for (std::size_t i = 0; i < kCauseNames.size(); ++i) {
    page.Counter("commpool_lease_events_total", "Changes of a lease's state.",
                 {{"pool", pool}, {"cause", kCauseNames[i]}}, counters.events[i]);
  }
}

void AddWaits(Page& page, const char* what, const Counters::Waits& waits) {
  constexpr const char* kName = "commpool_wait_seconds";
  constexpr const char* kHelp = "From asking to the answer, for requests that had to wait.";
  page.Histogram(kName, kHelp, {{"for", what}, {"outcome", "granted"}}, waits.granted);
  page.Histogram(kName, kHelp, {{"for", what}, {"outcome", "refused"}}, waits.refused);
}

void AddSwitches(Page& page, const char* direction, const Counters::Switches& switches) {
  const Labels labels = {{"direction", direction}};
  page.Histogram("commpool_switch_wait_seconds",
                 "How long a region waited before its first chunk moved.", labels, switches.waits);
  page.Histogram("commpool_switch_copy_seconds", "How long its chunks then took to move.", labels,
                 switches.copies);
  page.Counter("commpool_switch_bytes_total",
               "What regions have copied between a GPU and the host.", labels, switches.copied);
}

void AddDaemon(Page& page, const MetricsSnapshot& snapshot) {
  page.Gauge("commpool_sessions", "Client processes.", {}, snapshot.sessions);
  for (const auto& [what, limit] : {std::pair("sessions", &Limits::sessions),
                                    {"leases", &Limits::leases},
                                    {"waiters", &Limits::waiters},
                                    {"fds", &Limits::fds}}) {
    page.Gauge("commpool_tenant_limit", "The most that one tenant may have at a time.",
               {{"resource", what}}, snapshot.limits.*limit);
  }
  page.Gauge("commpool_record_up_to_date", "0 while DIR/record cannot be written.", {},
             snapshot.recorded);

  const ReloadHealth& reloads = snapshot.reloads;
  for (const auto& [outcome, count] :
       {std::pair("success", reloads.successes), {"failure", reloads.failures}}) {
    page.Counter("commpool_config_reloads_total", "Reloads of the config file.",
                 {{"outcome", outcome}}, count);
  }
  page.Gauge("commpool_config_last_reload_successful", "0 if the last reload failed.", {},
             !reloads.last_failed);
  page.Gauge("commpool_config_last_reload_success_timestamp_seconds",
             "When the config in force was read.", {}, Seconds(reloads.loaded.time_since_epoch()));
  page.Gauge("commpool_config_restart_needed", "1 if the file changes a key that needs a restart.",
             {}, reloads.restart_needed);
  page.Gauge("process_start_time_seconds", "When the daemon started.", {},
             Seconds(snapshot.start_time.time_since_epoch()));
}

void AddFds(Page& page) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  page.Gauge("process_max_fds", "The daemon's limit on open files.", {}, limit.rlim_cur);
  std::error_code error;
  std::uint64_t open = 0;
  for (std::filesystem::directory_iterator fd("/proc/self/fd", error), end; !error && fd != end;
       fd.increment(error)) {
    ++open;
  }
  if (!error) page.Gauge("process_open_fds", "The daemon's open files.", {}, open);
}

}  // namespace

std::vector<prometheus::MetricFamily> Families(const MetricsSnapshot* snapshot) {
  Page page;
  page.Gauge("commpool_build_info", "Always 1.", {{"version", COMMPOOL_VERSION}}, 1);
  page.Gauge("commpool_ledger_up", "0 if the ledger did not answer this scrape in time.", {},
             snapshot != nullptr);
  page.Counter("commpool_log_lines_lost_total", "Lines that the log's reader was too slow for.", {},
               LostLogLines());
  AddFds(page);
  if (snapshot == nullptr) return page.Take();

  for (std::size_t i = 0; i < snapshot->pools.size(); ++i) {
    AddHoldings(page, snapshot->pools[i]);
    AddTally(page, snapshot->pools[i].spec.name, snapshot->counters.pools.at(i));
  }
  AddWaits(page, "room", snapshot->counters.for_room);
  AddWaits(page, "name", snapshot->counters.for_name);
  AddSwitches(page, "suspend", snapshot->counters.suspends);
  AddSwitches(page, "resume", snapshot->counters.resumes);
  AddDaemon(page, *snapshot);
  return page.Take();
}

}  // namespace commpool::daemon
