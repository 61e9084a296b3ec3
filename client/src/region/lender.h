// Gives up a session's lazily held chunks when the daemon asks, whatever the application is doing.
#pragma once

#include <memory>

#include "client/src/session/session.h"

namespace commpool::client {

class Region;

// Its thread starts with the first region that lends, and ends soon after this does. Thread-safe.
class Lender {
 public:
  explicit Lender(std::shared_ptr<Session> session);
  Lender(const Lender&) = delete;
  ~Lender();

  // From now on, the region may be asked for chunks whenever it is suspended.
  void Add(const std::shared_ptr<Region>& region);

 private:
  class Worker;

  const std::shared_ptr<Worker> worker_;
};

}  // namespace commpool::client
