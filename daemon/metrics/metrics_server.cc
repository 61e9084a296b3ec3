#include "daemon/metrics/metrics_server.h"

#include <prometheus/exposer.h>

#include <future>
#include <thread>

#include "common/mutex.h"
#include "daemon/base/log.h"
#include "daemon/metrics/families.h"

namespace commpool::daemon {
namespace {

using Clock = std::chrono::steady_clock;

// Well inside Prometheus's usual timeout, so that a stuck ledger is told from a dead daemon.
constexpr std::chrono::seconds kScrapeTimeout(2);
// After a snapshot the loop is left alone for this many times as long as that took.
constexpr int kRestFactor = 50;

// Never destroyed: its threads would keep a restart waiting for seconds.
prometheus::Exposer* exposer = nullptr;

class Collector final : public prometheus::Collectable {
 public:
  Collector(EventLoop& loop, const Engine& engine, const ReloadHealth& reloads)
      : loop_(loop), engine_(engine), reloads_(reloads) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const MutexLock lock(mutex_);
    // One question at a time, so that none pile up on a loop that is stuck. An answer that came
    // after its scrape gave up is out of date.
    if (!answer_.valid() || answer_.wait_for(Duration::zero()) == std::future_status::ready) Ask();
    if (answer_.wait_until(deadline_) != std::future_status::ready) return Families(nullptr);
    const Answer answer = answer_.get();
    rest_until_ = Clock::now() + std::min<Duration>(kRestFactor * answer.took, kScrapeTimeout);
    return Families(&answer.snapshot);
  }

 private:
  struct Answer {
    MetricsSnapshot snapshot;
    Duration took;
  };

  void Ask() const COMMPOOL_REQUIRES(mutex_) {
    std::this_thread::sleep_until(rest_until_);
    const auto promise = std::make_shared<std::promise<Answer>>();
    answer_ = promise->get_future();
    deadline_ = Clock::now() + kScrapeTimeout;
    loop_.Post([promise, &engine = engine_, &reloads = reloads_] {
      const Clock::time_point start = Clock::now();
      promise->set_value({TakeSnapshot(engine, reloads), Clock::now() - start});
    });
  }

  EventLoop& loop_;
  const Engine& engine_;
  const ReloadHealth& reloads_;

  mutable Mutex mutex_;
  mutable std::future<Answer> answer_ COMMPOOL_GUARDED_BY(mutex_);
  mutable Clock::time_point deadline_ COMMPOOL_GUARDED_BY(mutex_);
  mutable Clock::time_point rest_until_ COMMPOOL_GUARDED_BY(mutex_);
};

}  // namespace

MetricsServer::MetricsServer(EventLoop& loop, const Engine& engine, const ReloadHealth& reloads,
                             const std::string& address)
    : collector_(std::make_shared<Collector>(loop, engine, reloads)) {
  try {
    // A client that connects and says nothing holds a thread until the timeout.
    exposer = new prometheus::Exposer(std::vector<std::string>{
        "listening_ports", address, "num_threads", "4", "request_timeout_ms", "2000"});
  } catch (const std::runtime_error&) {
    throw Failure(Code::kUnavailable, "cannot serve metrics on ", address,
                  ": the port is taken or privileged, or the address is not this node's.")
        .WithAdvice("Change metrics.listen.");
  }
  exposer->RegisterCollectable(collector_);
  Log(Level::kInfo, "serving metrics at http://", address.substr(0, address.rfind(':') + 1),
      exposer->GetListeningPorts().at(0), "/metrics");
}

// This waits for a scrape that has begun.
MetricsServer::~MetricsServer() { exposer->RemoveCollectable(collector_); }

}  // namespace commpool::daemon
