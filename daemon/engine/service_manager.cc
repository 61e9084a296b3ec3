#include "daemon/engine/service_manager.h"

#include <systemd/sd-daemon.h>

#include <cstdlib>
#include <memory>

#include "common/number.h"
#include "daemon/base/log.h"
#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

constexpr std::string_view kPrefix = "lease-";

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

void Send(const std::string& state, const int* fd) {
  if (const int result = ::sd_pid_notify_with_fds(0, 0, state.c_str(), fd, fd != nullptr ? 1 : 0);
      result < 0) {
    Log(Level::kWarning, ErrnoFailure(-result, "cannot tell systemd ", state).what());
  }
}

}  // namespace

void Notify(const std::string& state) { Send(state, nullptr); }

void NotifyReady(std::string_view status) {
  // systemd drops a message of over 4 KiB, and would then wait for READY=1 in vain.
  constexpr std::size_t kLongest = 900;
  Notify(Cat("READY=1\nSTATUS=", Printable(status.substr(0, kLongest))));
}

void NotifyReloading() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  Notify(Cat("RELOADING=1\nMONOTONIC_USEC=", now / std::chrono::microseconds(1)));
}

std::optional<Duration> WatchdogPeriod() {
  std::uint64_t microseconds = 0;
  if (::sd_watchdog_enabled(0, &microseconds) <= 0) return std::nullopt;
  return std::chrono::microseconds(microseconds) / 4;
}

FdStore::FdStore() : available_(std::getenv("NOTIFY_SOCKET") != nullptr) {
  char** names = nullptr;
  const int count = ::sd_listen_fds_with_names(/*unset_environment=*/1, &names);
  const std::unique_ptr<void, Free> list(static_cast<void*>(names));
  for (int i = 0; i < count; ++i) {
    Fd fd(SD_LISTEN_FDS_START + i);
    const std::unique_ptr<char, Free> owned(names[i]);
    const std::string_view name = owned.get();
    if (!name.starts_with(kPrefix)) continue;
    const LeaseId id{ToNumber<std::uint64_t>(name.substr(kPrefix.size())).value_or(0)};
    passed_[id] = std::move(fd);
    kept_.insert(id);
  }
}

void FdStore::Keep(LeaseId lease, int fd) {
  if (!available_ || !kept_.insert(lease).second) return;
  // systemd would otherwise poll it, and drop a GPU's fd at its first error.
  Send(Cat("FDSTORE=1\nFDPOLL=0\nFDNAME=", kPrefix, Number(lease)), &fd);
}

void FdStore::Drop(LeaseId lease) {
  if (kept_.erase(lease) != 0) Notify(Cat("FDSTOREREMOVE=1\nFDNAME=", kPrefix, Number(lease)));
}

}  // namespace commpool::daemon
