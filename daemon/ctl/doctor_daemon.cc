// doctor's checks of the daemon.
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "common/packet_socket.h"
#include "common/paths.h"
#include "daemon/base/cgroup.h"
#include "daemon/ctl/control_client.h"
#include "daemon/ctl/doctor_checks.h"
#include "daemon/ctl/public_status.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

namespace fs = std::filesystem;
using enum Verdict;

constexpr std::chrono::seconds kProbeTimeout(5);
// The kernel gives its first PID namespace this fixed number.
constexpr std::string_view kHostNamespace = "pid:[4026531836]";
constexpr const char* kUseHostNamespace =
    "Run commpoold in the host's PID namespace (hostPID: true, or docker run --pid=host). Until "
    "then it shows no pid for such a holder, and treats all of a user's jobs as one tenant.";

std::optional<mode_t> ModeOf(const fs::path& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? std::optional(status.st_mode & 07777) : std::nullopt;
}

std::string AdviceOnClientSocket(const fs::path& dir, Code code) {
  switch (code) {
    case Code::kNotFound:
      if (ModeOf(dir / "client.sock")) {
        return Cat(dir.native(),
                   " is the daemon's public/ itself. Name its parent, or mount it at ",
                   (dir / "public").native(), ".");
      }
      return "Start commpoold (systemctl start commpoold), name its directory with COMMPOOL_DIR, "
             "or put `commpoolctl run --` before your command. A container needs the daemon's "
             "public/ mounted.";
    case Code::kUnavailable:
      return "The daemon was killed or crashed. Read its log (journalctl -u commpoold) and start "
             "it again.";
    case Code::kPermissionDenied:
      return "Ask the operator to let your user through each directory of that path, and write to "
             "the socket.";
    case Code::kTimeout:
      return "It is stopped or hung. Send it SIGCONT, or restart it.";
    default:
      return "Check the directory's name, and read the daemon's log.";
  }
}

Finding CheckClientSocket(const fs::path& dir, Reach& reach) {
  try {
    const fs::path socket = ClientSocketPath(dir);
    reach.session = std::make_unique<TrialSession>(socket);
    return {"client-socket", kOk, Cat(socket.native(), " gave this user a session")};
  } catch (const Failure& failure) {
    return {"client-socket", kProblem, failure.what(), AdviceOnClientSocket(dir, failure.code())};
  }
}

Finding CheckControlSocket(const fs::path& dir, Reach& reach) {
  const char* check = "control-socket";
  try {
    const fs::path socket = ControlSocketPath(dir);
    if (::access(socket.c_str(), W_OK) != 0) {
      const Failure why = ErrnoFailure(errno, "cannot open ", socket.native());
      if (const auto status = ReadPublicStatus(dir, kProbeTimeout)) {
        reach.pools = status->pools();
        reach.cards = status->cards();
        reach.daemon = status->daemon();
      }
      return {check, kNote, why.what(),
              reach.session ? "Trainers do not need it, nor do status and top on the host. Run "
                              "the other commands there, as an operator."
                            : ""};
    }
    const Control control(dir, kProbeTimeout);
    reach.pools = control.List(v1::ListPoolsRequest());
    reach.cards = control.List(v1::ListCardsRequest());
    reach.daemon = control.Call(v1::GetDaemonRequest());
    return {check, kOk, Cat(socket.native(), " answers")};
  } catch (const Failure& failure) {
    if (!reach.session) return {check, kNote, "it does not answer either"};
    return {check, kWarning, failure.what(),
            "Trainers are served. Restart commpoold to manage it."};
  }
}

void CheckPermissions(const fs::path& dir, Findings& findings) {
  const char* check = "permissions";
  const std::size_t before = findings.size();
  const fs::path control = dir / "control.sock";
  const fs::path client = dir / "public" / "client.sock";
  if ((ModeOf(control).value_or(0) & S_IWOTH) != 0) {
    findings.push_back({check, kProblem,
                        Cat("every user may open ", control.native(), ", and so revoke any lease"),
                        "Take that away with chmod o-rwx."});
  }
  bool all_may_connect = (ModeOf(client).value_or(S_IWOTH) & S_IWOTH) != 0;
  for (const fs::path& each : {dir, client.parent_path()}) {
    const mode_t mode = ModeOf(each).value_or(S_IXOTH);
    all_may_connect = all_may_connect && (mode & S_IXOTH) != 0;
    if ((mode & S_IWOTH) != 0 && (mode & S_ISVTX) == 0) {
      findings.push_back({check, kProblem,
                          Cat("every user may replace the sockets under ", each.native()),
                          "Take that away with chmod o-w."});
    }
  }
  if (findings.size() > before) return;
  if (!ModeOf(client)) {
    findings.push_back({check, kNote, "not checked: no socket was found"});
  } else if (all_may_connect) {
    findings.push_back({check, kOk, "client.sock is open to every user, and control.sock is not"});
  } else {
    findings.push_back({check, kNote, Cat("not every user may reach ", client.native()),
                        "If they all should, give it mode 0666 and its directories 0755."});
  }
}

// How many PID namespaces the process is in, from that of /proc down. 0 if /proc does not say.
std::ptrdiff_t NamespaceDepth(const std::string& process) {
  std::ifstream status(Cat("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("NSpid:")) return std::ranges::count(line, '\t');
  }
  return 0;
}

Finding CheckNamespace(const Reach& reach) {
  const char* check = "pid-namespace";
  if (reach.daemon) {
    // The trial session is open, so this process is among those counted.
    if (const std::uint32_t unseen = reach.daemon->unseen_session_count(); unseen > 0) {
      return {check, kWarning,
              Cat("the daemon cannot see the process behind ", unseen, " of ",
                  Count(reach.daemon->session_count(), "session")),
              kUseHostNamespace};
    }
    if (reach.daemon->pid_namespace() == kHostNamespace) {
      return {check, kOk, "the daemon is in the host's PID namespace, and sees every process"};
    }
    return {check, kOk, "the daemon sees all its clients, from a namespace that is not the host's"};
  }
  if (!reach.session) return {check, kNote, "not checked: it needs a daemon"};
  // The daemon's pid means something to /proc only if that is of this process's own namespace.
  const pid_t pid = reach.session->daemon_pid();
  const std::ptrdiff_t depth =
      pid != 0 && NamespaceDepth("self") == 1 ? NamespaceDepth(Cat(pid)) : 0;
  if (depth == 1) return {check, kOk, "this process and the daemon are in the same PID namespace"};
  if (depth > 1) return {check, kWarning, "the daemon cannot see this process", kUseHostNamespace};
  return {check, kNote, "this process cannot see the daemon's, as is usual in a container",
          "To check that the daemon sees your job, have an operator run doctor while it runs."};
}

Finding CheckVersions(const Reach& reach) {
  const char* check = "versions";
  if (!reach.session)
    return {check, kNote, "commpoolctl is " COMMPOOL_VERSION "; no daemon to ask"};
  const v1::Welcome& welcome = reach.session->welcome();
  if (welcome.daemon_version() == COMMPOOL_VERSION &&
      welcome.protocol_version() == kProtocolVersion) {
    return {check, kOk,
            Cat("commpoold and commpoolctl are " COMMPOOL_VERSION ", protocol ", kProtocolVersion)};
  }
  return {check, kWarning,
          Cat("commpoold is ", welcome.daemon_version(), " (protocol ", welcome.protocol_version(),
              ") and commpoolctl is " COMMPOOL_VERSION " (protocol ", kProtocolVersion, ")"),
          "Install the same release of both, and restart commpoold after an upgrade."};
}

void CheckPools(const Reach& reach, Findings& findings) {
  for (const v1::Pool& pool : reach.pools.pools()) {
    if (pool.state() <= v1::POOL_STATE_OPEN) continue;
    const std::string name = ShortName(pool.name());
    findings.push_back({"pools", kWarning,
                        Cat(name, " is ", Word(pool.state()), ", and refuses new jobs"),
                        Cat("When the maintenance is over: commpoolctl drain --undo ", name)});
  }
}

// The kernel charges a host slab's pages to the job that touches them.
void CheckHostLimit(const Reach& reach, Findings& findings) {
  const auto host = std::ranges::find(reach.pools.pools(), "host", &v1::Pool::name);
  const std::optional<Bytes> allowed = SharedMemoryLimit();
  if (host == reach.pools.pools().end() || !allowed || host->limit_bytes() <= *allowed) return;
  findings.push_back({"host-limit", kWarning,
                      Cat("the host pool may lease ", FormatBytes(host->limit_bytes()),
                          ", but this process's cgroup allows ", FormatBytes(*allowed)),
                      "A job that leases more here is killed, and does not wait. Lower "
                      "--host-limit, set a quota, or give the cgroup more memory."});
}

Finding CheckCard(const v1::Card& card) {
  const char* check = "card";
  const std::string name = ShortName(card.pool());
  constexpr const char* kLetItSee =
      "A job may be granted memory that another process holds. Run commpoold in the host's PID "
      "namespace, and check that nvidia-smi lists processes there.";
  if (!card.trouble().empty()) {
    return {check, kWarning, Cat("the daemon goes by leases alone on ", name, ": ", card.trouble()),
            kLetItSee};
  }
  if (card.unexplained_bytes() > 0) {
    return {check, kWarning,
            Cat("NVML names no process for ", FormatBytes(card.unexplained_bytes()), " of ", name,
                ", so for that the daemon goes by leases alone"),
            kLetItSee};
  }
  const std::string use = Cat(name, " has ", FormatBytes(card.used_bytes()), " of ",
                              FormatBytes(card.total_bytes()), " in use");
  if (card.outside_bytes() == 0) return {check, kOk, Cat(use, ", and none outside a lease")};
  const auto most = std::ranges::max_element(card.processes(), {}, &v1::CardProcess::outside_bytes);
  return {check, kNote,
          Cat(use, ", and ", FormatBytes(card.outside_bytes()), " outside any lease, most by pid ",
              most->pid(), " (", most->command(), ")"),
          "That memory takes no turns. commpoolctl status shows whose it is."};
}

}  // namespace

Reach CheckDaemon(const fs::path& dir, Findings& findings) {
  Reach reach;
  findings.push_back(CheckClientSocket(dir, reach));
  findings.push_back(CheckControlSocket(dir, reach));
  CheckPermissions(dir, findings);
  findings.push_back(CheckNamespace(reach));
  findings.push_back(CheckVersions(reach));
  CheckPools(reach, findings);
  CheckHostLimit(reach, findings);
  for (const v1::Card& card : reach.cards.cards()) findings.push_back(CheckCard(card));
  return reach;
}

}  // namespace commpool::daemon::ctl
