#include "daemon/log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <array>

#include "daemon/text.h"

namespace commpool::daemon {
namespace {

spdlog::level::level_enum ToSpdlog(Level level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels.at(static_cast<std::size_t>(level));
}

}  // namespace

Logging::Logging(const std::string& level) {
  constexpr std::size_t kQueuedLines = 4096;
  spdlog::init_thread_pool(kQueuedLines, 1);
  spdlog::set_default_logger(spdlog::create_async_nb<spdlog::sinks::stderr_sink_mt>("commpoold"));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  SetLogLevel(level);
}

Logging::~Logging() { spdlog::shutdown(); }

void SetLogLevel(const std::string& level) { spdlog::set_level(spdlog::level::from_str(level)); }

bool LogEnabled(Level level) {
  const spdlog::logger* logger = spdlog::default_logger_raw();
  return logger != nullptr && logger->should_log(ToSpdlog(level));
}

void LogLine(Level level, std::string_view line) {
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(Printable(line)));
}

}  // namespace commpool::daemon
