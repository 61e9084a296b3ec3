#include "tests/support/daemon_process.h"

#include <sys/socket.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/packet_socket.h"
#include "common/paths.h"
#include "tests/sim/control.h"

namespace commpool::testing {
namespace {

using Json = nlohmann::json;

std::string Program(const char* name) {
  return (ThisProgram().parent_path() / "../../bin" / name).lexically_normal();
}

// Protobuf's JSON quotes 64-bit numbers.
std::uint64_t Number(const Json& object, const char* field) {
  const Json& value = object.at(field);
  return value.is_string() ? std::stoull(value.get<std::string>()) : value.get<std::uint64_t>();
}

void AddDefault(std::vector<std::string>& flags, const std::string& flag,
                const std::string& value) {
  if (std::ranges::count(flags, flag) == 0) flags.insert(flags.end(), {flag, value});
}

bool Listens(const std::filesystem::path& dir) {
  const sockaddr_un address = SocketAddress(ClientSocketPath(dir));
  return std::filesystem::exists(ControlSocketPath(dir)) &&
         ::connect(NewPacketSocket().get(), reinterpret_cast<const sockaddr*>(&address),
                   sizeof address) == 0;
}

}  // namespace

std::string DaemonView::Ctl(const std::vector<std::string>& arguments) const {
  std::vector<std::string> command{Program("commpoolctl"), "--dir", dir_};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return OutputOf(command);
}

std::uint64_t DaemonView::LeasedBytes(const std::string& pool) const {
  const Json status = Json::parse(Ctl({"status", "--json"}));
  for (const Json& entry : status.at("pools")) {
    if (entry.at("name") == pool) return Number(entry, "leased_bytes");
  }
  throw Failure(Code::kNotFound, "the daemon has no pool ", pool);
}

std::uint64_t DaemonView::LeasedBytes() const {
  const Json status = Json::parse(Ctl({"status", "--json"}));
  std::uint64_t total = 0;
  for (const Json& entry : status.at("pools")) total += Number(entry, "leased_bytes");
  return total;
}

std::vector<LeaseView> DaemonView::Leases() const {
  const Json listing = Json::parse(Ctl({"leases", "--json"}));
  std::vector<LeaseView> leases;
  for (const Json& entry : listing.at("leases")) {
    LeaseView& lease = leases.emplace_back(LeaseView{.id = Cat(Number(entry, "id")),
                                                     .pool = entry.at("pool"),
                                                     .group = entry.at("group"),
                                                     .state = entry.at("state"),
                                                     .origin = entry.at("origin"),
                                                     .size_bytes = Number(entry, "size_bytes")});
    for (const Json& holder : entry.at("holders")) {
      lease.holders.push_back(static_cast<pid_t>(Number(holder, "pid")));
    }
  }
  return leases;
}

DaemonProcess::DaemonProcess(std::vector<std::string> flags, Environment environment)
    : DaemonView(TempDir::path()) {
  if (sim::Present()) {
    environment.try_emplace("LD_LIBRARY_PATH", sim::Directory());
    AddDefault(flags, "--device-nodes", sim::Directory() / "dev");
  }
  AddDefault(flags, "--log-level", "warning");
  flags.insert(flags.begin(), {Program("commpoold"), "--dir", dir()});
  process_.emplace(std::move(flags), environment);
  if (!WaitUntil([&] { return process_->Poll() || Listens(dir()); }) || process_->Poll()) {
    throw Failure(Code::kUnavailable, "commpoold did not start: its status is ", Kill());
  }
}

}  // namespace commpool::testing
