// Serves DIR/status.sock, on which every user can see who has the memory.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/base/event_loop.h"
#include "daemon/base/time_budget.h"
#include "daemon/engine/engine.h"

namespace commpool::daemon {

// Writes one v1::Status to each connection, and closes it. It never reads, so no user can change
// anything here. Use it on the loop's thread.
class StatusServer {
 public:
  StatusServer(EventLoop& loop, Engine& engine, Fd listener)
      : loop_(loop),
        engine_(engine),
        acceptor_(loop, std::move(listener), [this](Fd socket) { Accept(std::move(socket)); }) {}

 private:
  struct Reader {
    Fd socket;
    std::shared_ptr<const std::string> status;
    std::size_t sent = 0;
    std::optional<Watch> watch;
  };

  void Accept(Fd socket);
  void Send(std::uint64_t id);

  EventLoop& loop_;
  Engine& engine_;
  Acceptor acceptor_;
  TimeBudget budget_;
  std::shared_ptr<const std::string> status_;
  std::map<std::uint64_t, Reader> readers_;  // The oldest first.
  std::uint64_t last_reader_ = 0;
};

}  // namespace commpool::daemon
