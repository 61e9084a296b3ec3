// commpoold: puts the daemon together, and takes it apart at SIGTERM or SIGINT.
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "common/paths.h"
#include "daemon/base/log.h"
#include "daemon/base/runtime_dir.h"
#include "daemon/base/text.h"
#include "daemon/config/flags.h"
#include "daemon/config/ledger_options.h"
#include "daemon/control/control_server.h"
#include "daemon/control/status_server.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/reloader.h"
#include "daemon/metrics/metrics_server.h"
#include "daemon/session/session_server.h"

namespace commpool::daemon {
namespace {

constexpr unsigned kExitSeconds = 5;
constexpr std::chrono::milliseconds kDirectoryCheckPeriod(100);

// REQUIRES: no other thread exists yet, so that all inherit the mask.
Fd CatchSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGTERM);
  ::sigaddset(&signals, SIGINT);
  ::sigaddset(&signals, SIGHUP);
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

Devices FindDevices(const Config& config) {
  Devices devices = GpuDevices(config.device_nodes);
  devices.insert(devices.begin(), HostDevice());
  return devices;
}

void Complain(const std::exception& error) {
  std::cerr << "commpoold: " << Printable(error.what()) << "\n";
}

// Runs the loop until a signal says to stop, and calls `repair` whenever files have gone from the
// directory. That is off the loop, since it runs the loop itself while gRPC shuts down.
void RunUntilStopped(EventLoop& loop, const Fd& signals, Reloader& reloader, const RuntimeDir& dir,
                     const Task& repair) {
  try {
    for (bool stopped = false;; repair()) {
      const Watch watch(loop, signals.get(), [&] {
        signalfd_siginfo signal{};
        CheckErrno(::read(signals.get(), &signal, sizeof signal), "cannot read a signal");
        if (signal.ssi_signo == SIGHUP) return reloader.Reload();
        stopped = true;
        loop.Stop();
      });
      // It waits for a second sighting, so that whoever is removing the files can finish.
      const Ticker check(loop, kDirectoryCheckPeriod, [&, was_whole = true]() mutable {
        if (const bool whole = dir.IsWhole(); !std::exchange(was_whole, whole) && !whole)
          loop.Stop();
      });
      loop.Run();
      if (stopped) return;
    }
  } catch (const std::exception& error) {
    // Unwinding would hang: gRPC waits for its open calls, and only the loop can end them.
    Complain(error);
    std::_Exit(1);
  }
}

void Serve(const DaemonFlags& flags, const Config& config) {
  FdStore fd_store;
  const Fd signals = CatchSignals();
  const Logging logging(config.log_level);
  const int fds = RaiseFileLimit();
  RuntimeDir dir(config.dir);

  Devices devices = FindDevices(config);
  const LedgerOptions options = OptionsFor(config, devices, fds);
  EventLoop loop;
  Engine engine(loop, options, std::move(devices), dir.record(), std::move(fd_store));
  SessionRegistry registry(loop, engine, ExecLocks(dir.exec_locks()));
  if (const std::size_t leases = engine.ledger().leases().size()) {
    Log(Level::kInfo, "leases taken over from the last daemon: ", leases);
  }
  Reloader reloader(loop, engine, flags.pools.source, config, fds);
  std::optional<MetricsServer> metrics;
  if (!config.metrics_listen.empty()) {
    metrics.emplace(loop, engine, reloader.health(), config.metrics_listen);
  }
  std::optional<ControlServer> control(std::in_place, loop, engine, dir.control_socket());
  std::optional<StatusServer> status(std::in_place, loop, engine, dir.ListenForReaders());
  // Last, so that whoever sees client.sock can use every socket.
  SessionServer sessions(loop, engine, registry, dir.ListenForClients());

  // From the loop, by when everything that the daemon keeps open has been made.
  loop.Post([&] {
    Log(Level::kInfo, "commpoold " COMMPOOL_VERSION " is serving in ", config.dir);
    if (const Fd ready(flags.ready_fd); ready) {
      CheckErrno(::write(ready.get(), "\n", 1), "cannot write to --ready-fd ", ready.get());
    }
    NotifyReady(Cat("serving in ", config.dir));
  });
  // On the loop, so that it is fed only while the ledger answers.
  std::optional<Ticker> watchdog;
  if (const auto period = WatchdogPeriod()) {
    watchdog.emplace(loop, *period, [] { Notify("WATCHDOG=1"); });
  }
  // If another daemon has taken the directory meanwhile, this one exits, and its clients go there.
  RunUntilStopped(loop, signals, reloader, dir, [&] {
    Log(Level::kWarning, "files have been removed from ", config.dir, ": making them again");
    dir.Repair();
    engine.RewriteRecord();
    control->Shutdown();
    control.emplace(loop, engine, dir.control_socket());
    status.emplace(loop, engine, dir.ListenForReaders());
    sessions.Replace(dir.ListenForClients());
  });
  Notify("STOPPING=1");
  // gRPC would remove the control socket, which may by now be another daemon's.
  if (!dir.HasLock()) std::_Exit(0);
  // A thread may be stuck in the driver, or writing to a log that nobody reads. The record is
  // already up to date.
  std::signal(SIGALRM, [](int) { ::_exit(0); });
  ::alarm(kExitSeconds);
  Log(Level::kInfo, "stopping; leases still held: ", engine.ledger().leases().size());
  control->Shutdown();
}

int Main(int argc, char** argv) {
  DaemonFlags flags;
  if (const std::optional<int> status = ParseDaemonFlags(argc, argv, flags)) return *status;
  const ConfigSource& source = flags.pools.source;
  Config config;
  try {
    config = source.Load();
    ClientSocketPath(config.dir);  // Throws if it is too long.
  } catch (const Failure& failure) {
    Complain(failure);
    return kUsageError;
  }
  if (!flags.check) {
    Serve(flags, config);
  } else if (source.file.empty()) {
    std::cout << "the flags are valid; no --config was given\n";
  } else {
    std::cout << Printable(source.file.native()) << " is valid\n";
  }
  return 0;
}

}  // namespace
}  // namespace commpool::daemon

int main(int argc, char** argv) {
  namespace daemon = commpool::daemon;
  try {
    return daemon::Main(argc, argv);
  } catch (const std::exception& error) {
    daemon::Complain(error);
    return 1;
  }
}
