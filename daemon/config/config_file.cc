// From the TOML file and the flags to a Config.
#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "common/number.h"
#include "common/paths.h"
#include "common/posix.h"
#include "daemon/base/files.h"
#include "daemon/base/text.h"
#include "daemon/config/config.h"
#include "daemon/config/section.h"
#include "daemon/config/source.h"

namespace commpool::daemon {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLargestFile = 4 << 20;

Schema MakeSchema() {
  Schema schema = {{"limits", {"sessions", "leases", "waiters", "ttl", "watchers"}},
                   {"metrics", {"listen"}},
                   {"quota", {"tenant", "pool", "limit"}},
                   {"share", {"tenants"}}};
  std::vector<std::string_view> top;
  for (const Setting& setting : Settings()) top.push_back(setting.key);
  for (const auto& [table, keys] : schema) top.push_back(table);
  schema[""] = top;
  return schema;
}

std::string ReadText(const fs::path& path) {
  const std::optional<std::string> text = ReadFile(path, kLargestFile);
  if (!text) throw ErrnoFailure(ENOENT, "cannot read ", path.native());
  if (text->size() > kLargestFile) {
    throw Failure(Code::kInvalidArgument, path.native(), ": a config file has at most ",
                  FormatBytes(kLargestFile));
  }
  return *text;
}

// What to do about a line that is not TOML, where it is a common slip.
std::string Advise(const std::string& text, const toml::parse_error& error) {
  const std::string what(error.description());
  if (what.find("utf-8") != std::string::npos) return "Save the file as UTF-8.";
  if (what.find("redefine") != std::string::npos) return "Expected each key once.";
  std::istringstream lines(text);
  std::string line;
  for (unsigned i = 0; i < error.source().begin.line; ++i) std::getline(lines, line);
  if (Trimmed(line).find('\r') != std::string::npos) return "End each line with LF or CRLF.";
  if (line.find("\u00a0") != std::string::npos)
    return "Replace its no-break space with a plain one.";
  const std::size_t equals = line.find('=');
  if (equals == std::string::npos) return "Expected key = \"value\", a [table] or a # comment.";
  const std::string_view rest = std::string_view(line).substr(equals + 1);
  const std::string_view value = Trimmed(rest.substr(0, rest.find('#')));
  const auto plain = [](char letter) { return letter >= ' ' && letter <= '~' && letter != '"'; };
  if (value.empty() || !std::ranges::all_of(value, plain) || value[0] == '[' || value[0] == '\'') {
    return "Expected a value in straight quotes.";
  }
  return Cat("A value with a unit or a word goes in quotes: ", Quoted(value), ".");
}

// The parser recurses once for each dot in a key, with no limit, and takes some invalid text for
// impossible. So a child process tries the text first, and a crash or a hang ends only the child.
bool ParserSurvives(const std::string& text) {
  constexpr unsigned kMostSeconds = 30;
  auto [reader, writer] = NewPipe();
  const pid_t child = CheckErrno(::fork(), "cannot start a process");
  if (child == 0) {
    ::dup2(writer.get(), STDOUT_FILENO);
    ::close_range(STDERR_FILENO, ~0U, 0);
    ::prctl(PR_SET_DUMPABLE, 0);
    std::signal(SIGALRM, SIG_DFL);
    ::alarm(kMostSeconds);
    Quietly([&] { std::ignore = toml::parse(text); });  // The parent will report an error.
    ::_exit(::write(STDOUT_FILENO, "\n", 1) == 1 ? 0 : 1);
  }
  writer = Fd();
  char done = 0;
  const bool survived = TEMP_FAILURE_RETRY(::read(reader.get(), &done, 1)) == 1;
  ::waitpid(child, nullptr, 0);
  return survived;
}

toml::table Parse(const fs::path& path) {
  const std::string text = ReadText(path);
  if (!ParserSurvives(text)) {
    throw Failure(Code::kInvalidArgument, path.native(), ": this cannot be read as TOML.")
        .WithAdvice("Look for a key with very many dots.");
  }
  try {
    return toml::parse(text, path.native());
  } catch (const toml::parse_error& error) {
    throw Failure(Code::kInvalidArgument, path.native(), ":", error.source().begin.line,
                  ": this is not TOML. ", Advise(text, error), " (", error.description(), ")");
  }
}

void ReadLimits(const Section& section, Limits& limits) {
  const auto count = [&](std::string_view key, int& limit, int least) {
    constexpr int kMost = 1'000'000'000;
    section.Read(key, [&](const std::string& text) {
      const std::optional<int> number = ToNumber(Trimmed(text), least, kMost);
      if (!number) {
        throw Failure(Code::kInvalidArgument, "expected a whole number from ", least, " to ", kMost,
                      ", not ", Quoted(text));
      }
      limit = *number;
    });
  };
  count("sessions", limits.sessions, 1);
  count("leases", limits.leases, 1);
  count("waiters", limits.waiters, 0);
  count("watchers", limits.watchers, 0);
  section.Read("ttl", [&](const std::string& text) {
    limits.ttl = ParseDuration(text);
    if (limits.ttl == Duration::zero()) {
      throw Failure(Code::kInvalidArgument, "expected a duration above zero, as in 12h or 7d");
    }
  });
}

// An address is required: a port alone could be taken for loopback's, and be every interface's.
std::string CheckedAddress(const std::string& typed) {
  const std::string text = Folded(typed);
  if (text.empty()) return "";
  const std::size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  if (host == "localhost") host = "127.0.0.1";
  if (host.empty()) host = "0.0.0.0";
  in6_addr ignored{};
  const bool numeric =
      host.starts_with('[') && host.ends_with(']')
          ? ::inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &ignored) == 1
          : ::inet_pton(AF_INET, host.c_str(), &ignored) == 1;
  const std::optional<int> port = ToNumber(std::string_view(text).substr(colon + 1), 0, 65535);
  if (!numeric || !port || text.find('\0') != std::string::npos) {
    throw Failure(Code::kInvalidArgument, "expected an IP address and a port, as in ",
                  R"("127.0.0.1:9464", "[::1]:9464" or ":9464" for every address, not )",
                  Quoted(typed));
  }
  return Cat(host, ":", *port);
}

std::string CheckedPool(const std::string& text) {
  std::string pool = Folded(text);
  if (pool == "cpu") return "host";
  if (pool == "host" || pool == kEachGpu) return pool;
  constexpr std::string_view kShape = "gpu-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  const auto fits = [](unsigned char letter, unsigned char shape) {
    return shape == 'x' ? std::isxdigit(letter) != 0 : letter == shape;
  };
  if (std::ranges::equal(pool, kShape, fits)) return pool.replace(0, 3, "GPU");
  throw Failure(Code::kInvalidArgument, Quoted(text), R"( is not a pool: expected "host", "gpu")",
                " for each GPU, or a GPU's whole UUID as `commpoolctl status --json` shows it");
}

void ReadQuotas(const std::vector<Section>& sections, Config& config) {
  std::map<Rules::QuotaKey, unsigned> lines;
  for (const Section& section : sections) {
    Rules::QuotaKey key;
    section.Require("pool", [&](const std::string& text) { key.first = CheckedPool(text); });
    section.Require("tenant",
                    [&](const std::string& text) { key = Rules::KeyOf(key.first, Folded(text)); });
    section.Require("limit",
                    [&](const std::string& text) { config.quotas[key] = CheckedLimit(text); });
    if (const auto [first, added] = lines.emplace(key, section.line()); !added) {
      section.Refuse(Cat("expected one quota for ", key.second, " on ", key.first, ", and line ",
                         first->second, " has another"));
    }
  }
}

void ReadShare(const Section& section, Config& config) {
  section.RequireList("tenants", [&](const std::vector<std::string>& tenants) {
    if (tenants.size() != 2) {
      throw Failure(Code::kInvalidArgument, "expected two tenants, not ", tenants.size());
    }
    config.shares.insert(Rules::ShareOf(Folded(tenants[0]), Folded(tenants[1])));
  });
}

Config ReadConfigFile(const fs::path& path) {
  const Schema schema = MakeSchema();
  const toml::table table = Parse(path);
  const Section top(table, "", schema);
  Config config;
  for (const Setting& setting : Settings()) {
    top.Read(setting.key, [&](const std::string& text) {
      std::string& value = config.*setting.value = setting.check(Trimmed(text));
      if (setting.type == "DIR" && !value.empty()) value = path.parent_path() / value;
    });
  }
  if (const auto limits = top.Table("limits")) ReadLimits(*limits, config.limits);
  if (const auto metrics = top.Table("metrics")) {
    metrics->Read("listen",
                  [&](const std::string& text) { config.metrics_listen = CheckedAddress(text); });
  }
  ReadQuotas(top.Tables("quota"), config);
  for (const Section& share : top.Tables("share")) ReadShare(share, config);
  return config;
}

}  // namespace

Config ConfigSource::Load() const {
  Config config = file.empty() ? Config() : ReadConfigFile(file);
  for (const Setting& setting : Settings()) {
    const auto flag = flags.find(setting.key);
    if (flag != flags.end()) config.*setting.value = flag->second;
  }
  if (config.dir.empty()) config.dir = DefaultDir();
  return config;
}

}  // namespace commpool::daemon
