#include "client/src/session/exit_notice.h"

#include <sys/socket.h>

#include <cstdlib>
#include <set>
#include <utility>

namespace commpool::client {
namespace {

// Guarded by HoldOffFork(). Never destroyed, since it is needed while the process exits.
std::set<const ExitNotice*>& Notices() {
  static auto* const notices = [] {
    const auto at_exit = [](int status, void* /*unused*/) {
      if (status == 0) ExitNotice::SendAll();
    };
    ::on_exit(at_exit, nullptr);
    return new std::set<const ExitNotice*>;
  }();
  return *notices;
}

}  // namespace

ExitNotice::ExitNotice(int socket, std::string packet)
    : socket_(socket), packet_(std::move(packet)) {
  const auto lock = HoldOffFork();
  Notices().insert(this);
}

ExitNotice::~ExitNotice() {
  const auto lock = HoldOffFork();
  Notices().erase(this);
}

void ExitNotice::SendAll() noexcept {
  const auto lock = HoldOffFork();
  for (const ExitNotice* notice : Notices()) {
    if (!notice->fork_.IsHere()) continue;
    const std::string& packet = notice->packet_;
    ::send(notice->socket_, packet.data(), packet.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

}  // namespace commpool::client
