#include "daemon/engine/reloader.h"

#include "daemon/base/log.h"
#include "daemon/base/text.h"
#include "daemon/config/ledger_options.h"

namespace commpool::daemon {

Reloader::Reloader(EventLoop& loop, Engine& engine, ConfigSource source, Config config, int fds)
    : loop_(loop),
      engine_(engine),
      source_(std::move(source)),
      first_(std::move(config)),
      fds_(fds) {}

void Reloader::Reload() {
  NotifyReloading();
  if (source_.file.empty()) {
    Log(Level::kWarning, "there is nothing to reload: the daemon was started without --config");
    return Notify("READY=1");
  }
  again_ = reader_.joinable();
  if (again_) return;
  try {
    reader_ = std::jthread([this] {
      try {
        loop_.Post([this, config = Read()] { Apply(config); });
      } catch (const std::exception& error) {
        loop_.Post([this, why = std::string(error.what())] { Keep(why); });
      }
    });
  } catch (const std::system_error& error) {
    Keep(Cat("cannot start a thread: ", error.what()));
  }
}

Config Reloader::Read() const {
  // A pipe would now read as an empty file, and so lift every limit and quota.
  if (std::filesystem::is_other(source_.file)) {
    throw Failure(Code::kInvalidArgument, source_.file.native(),
                  ": only a regular file can be read again");
  }
  return source_.Load();
}

void Reloader::Apply(const Config& config) {
  try {
    engine_.Configure(OptionsFor(config, engine_.devices(), fds_));
  } catch (const Failure& failure) {
    return Keep(failure.what());
  }
  SetLogLevel(config.log_level);

  std::string fixed;
  for (const auto& [key, value] : {std::pair("dir", &Config::dir),
                                   {"device_nodes", &Config::device_nodes},
                                   {"metrics.listen", &Config::metrics_listen}}) {
    if (config.*value == first_.*value) continue;
    fixed += Cat("; ", key, " cannot change while the daemon runs, and stays ",
                 Quoted(first_.*value), " until a restart");
  }
  ++health_.successes;
  health_.last_failed = false;
  health_.restart_needed = !fixed.empty();
  health_.loaded = std::chrono::system_clock::now();
  const std::string status = Cat("reloaded ", source_.file.native(), fixed);
  Log(fixed.empty() ? Level::kInfo : Level::kWarning, status);
  Finish(status);
}

void Reloader::Keep(const std::string& why) {
  ++health_.failures;
  health_.last_failed = true;
  const std::string status = Cat("the reload failed, so the old config stays: ", why);
  Log(Level::kError, status);
  Finish(status);
}

void Reloader::Finish(const std::string& status) {
  if (reader_.joinable()) reader_.join();
  if (std::exchange(again_, false)) return Reload();
  NotifyReady(status);
}

}  // namespace commpool::daemon
