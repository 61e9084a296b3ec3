// commpoold: puts the daemon together, and takes it apart at SIGTERM or SIGINT.
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "daemon/control/control_server.h"
#include "daemon/engine.h"
#include "daemon/flags.h"
#include "daemon/log.h"
#include "daemon/runtime_dir.h"
#include "daemon/session/session_server.h"
#include "daemon/text.h"

namespace commpool::daemon {
namespace {

// For gRPC, the driver and the sockets, and those that are kept from slabs.
constexpr int kOwnFds = 320;
constexpr unsigned kExitSeconds = 5;

// REQUIRES: no other thread exists yet, so that all inherit the mask.
Fd CatchStopSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGTERM);
  ::sigaddset(&signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return Fd(CheckErrno(::signalfd(-1, &signals, SFD_CLOEXEC), "cannot catch signals"));
}

// Every slab takes an fd, and the usual soft limit is 1,024. Returns the limit.
int RaiseFileLimit() {
  rlimit limit{};
  CheckErrno(::getrlimit(RLIMIT_NOFILE, &limit), "cannot read the limit on open files");
  const rlim_t before = std::exchange(limit.rlim_cur, limit.rlim_max);
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) {
    Log(Level::kWarning, ErrnoFailure(errno, "cannot raise the limit on open files").what());
    limit.rlim_cur = before;
  }
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, 1 << 30));
}

Devices FindDevices(const PoolFlags& flags) {
  Devices devices = GpuDevices(flags.device_nodes);
  devices.insert(devices.begin(), HostDevice());
  return devices;
}

LedgerOptions OptionsFor(const PoolFlags& flags, const Devices& devices, int fds) {
  LedgerOptions options{.lease_ttl = ParseDuration(flags.lease_ttl),
                        .warm_for = ParseDuration(flags.warm_for)};
  // What one tenant leaves is more than the daemon keeps for itself, so others still get some.
  options.limits.fds = std::max(fds - kOwnFds, fds / 2) / 3 * 2;
  for (const auto& device : devices) {
    const DeviceInfo& info = device->info();
    const Bytes limit = ParseLimit(info.is_gpu ? flags.gpu_limit : flags.host_limit, info.total);
    options.pools.push_back({info.name, limit, info.granularity, info.is_gpu, info.description});
    Log(limit > info.total ? Level::kWarning : Level::kInfo, "pool ", info.name, " may lease ",
        FormatBytes(limit), " of ", FormatBytes(info.total), " (", info.description, ")");
  }
  return options;
}

void Complain(const std::exception& error) {
  std::cerr << "commpoold: " << Printable(error.what()) << "\n";
}

void RunUntilReadable(EventLoop& loop, const Fd& fd) {
  try {
    const Watch stop(loop, fd.get(), [&loop] { loop.Stop(); });
    loop.Run();
  } catch (const std::exception& error) {
    // Unwinding would hang: gRPC waits for its open calls, and only the loop can end them.
    Complain(error);
    std::_Exit(1);
  }
}

void Serve(const DaemonFlags& flags) {
  FdStore fd_store;
  const Fd stop_signals = CatchStopSignals();
  const Logging logging(flags.pools.log_level);
  const int fds = RaiseFileLimit();
  const RuntimeDir dir(flags.dir);

  Devices devices = FindDevices(flags.pools);
  const LedgerOptions options = OptionsFor(flags.pools, devices, fds);
  EventLoop loop;
  Engine engine(loop, options, std::move(devices), dir.record(), std::move(fd_store));
  Roster roster(loop, engine);
  if (const std::size_t leases = engine.ledger().leases().size()) {
    Log(Level::kInfo, "leases taken over from the last daemon: ", leases);
  }
  ControlServer control(loop, engine, dir.control_socket());
  // Last, so that whoever sees client.sock can use both sockets.
  const SessionServer sessions(loop, engine, roster, dir.ListenForClients());

  Log(Level::kInfo, "commpoold " COMMPOOL_VERSION " is serving in ", flags.dir);
  if (const Fd ready(flags.ready_fd); ready) {
    CheckErrno(::write(ready.get(), "\n", 1), "cannot write to --ready-fd ", ready.get());
  }
  Notify("READY=1");
  // On the loop, so that it is fed only while the ledger answers.
  std::optional<Ticker> watchdog;
  if (const auto period = WatchdogPeriod()) {
    watchdog.emplace(loop, *period, [] { Notify("WATCHDOG=1"); });
  }
  RunUntilReadable(loop, stop_signals);
  Notify("STOPPING=1");
  // A thread may be stuck in the driver, or writing to a log that nobody reads. The record is
  // already up to date.
  std::signal(SIGALRM, [](int) { ::_exit(0); });
  ::alarm(kExitSeconds);
  Log(Level::kInfo, "stopping; leases still held: ", engine.ledger().leases().size());
  control.Shutdown();
}

}  // namespace
}  // namespace commpool::daemon

int main(int argc, char** argv) {
  namespace daemon = commpool::daemon;
  try {
    daemon::DaemonFlags flags;
    if (const std::optional<int> status = ParseDaemonFlags(argc, argv, flags)) return *status;
    daemon::Serve(flags);
    return 0;
  } catch (const std::exception& error) {
    daemon::Complain(error);
    return 1;
  }
}
