// Serves /metrics to Prometheus.
#pragma once

#include <memory>
#include <string>

#include "daemon/engine/engine.h"
#include "daemon/engine/reloader.h"

namespace prometheus {
class Collectable;
}

namespace commpool::daemon {

// Its own threads speak HTTP and write the page. The loop only copies numbers, and only when asked.
// A process has at most one.
class MetricsServer {
 public:
  // `address` is "IP:PORT". Throws if it cannot listen there.
  MetricsServer(EventLoop& loop, const Engine& engine, const ReloadHealth& reloads,
                const std::string& address);
  MetricsServer(const MetricsServer&) = delete;
  ~MetricsServer();

 private:
  std::shared_ptr<prometheus::Collectable> collector_;
};

}  // namespace commpool::daemon
