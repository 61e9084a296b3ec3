// Sessions of several tenants send packets, with fds and without, to a real engine; between them
// they die, reconnect, meet operators and see the daemon restart. SessionCalls gets the packets
// without a socket, because the kernel would give every one of them this process's tenant.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <array>
#include <map>
#include <thread>

#include "daemon/base/log.h"
#include "daemon/session/session_calls.h"
#include "tests/daemon/ledger/ledger_invariants.h"
#include "tests/fuzz/session_script.h"
#include "tests/support/temp_dir.h"

namespace commpool::daemon {
namespace {

constexpr Bytes kLimit = 8 * kPage;
constexpr std::array kTenants = {"uid:1", "uid:1", "uid:2", "uid:1/slurm:7"};

// Host memory under the rules of a GPU: an fd to show, and slabs that clients create.
class PretendGpu final : public Device {
 public:
  PretendGpu() : Device({"GPU-0", "not a GPU", kLimit, kPage, /*is_gpu=*/true}) {}
  Fd CreateSlab(Bytes size) const override {
    if (size == 5 * kPage) throw Failure(Code::kOutOfMemory, "the device is full");
    return host_->CreateSlab(size);
  }
  Fd Recognize(Fd fd, Bytes /*size*/, std::uint64_t /*inode*/) const override { return fd; }
  std::filesystem::path Node() const override { return "/dev/null"; }

 private:
  std::unique_ptr<Device> host_ = HostDevice();
};

Fd Copy(int fd) { return Fd(CheckErrno(::dup(fd), "cannot copy an fd")); }
Fd OpenNull(int flags) { return Fd(CheckErrno(::open("/dev/null", flags), "cannot open a file")); }

std::ptrdiff_t CountFds() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

Devices TwoDevices() {
  Devices devices;
  devices.push_back(HostDevice());
  devices.push_back(std::make_unique<PretendGpu>());
  return devices;
}

struct Daemon {
  explicit Daemon(const std::filesystem::path& record)
      : engine(loop,
               {.pools = {{"host", kLimit, kPage}, {"GPU-0", kLimit, kPage, /*is_gpu=*/true}},
                .lease_ttl = std::chrono::hours(1),
                .warm_for = std::chrono::hours(1),
                .limits = {.sessions = 3, .leases = 8, .waiters = 3, .fds = 16}},
               TwoDevices(), record, FdStore()) {}

  EventLoop loop;
  Engine engine;
  SessionRegistry registry{loop, engine};
};

struct Client {
  Fd life;  // An eventfd, in the place of its pidfd.
  std::unique_ptr<SessionCalls> calls;
  std::uint64_t token = 0;
  std::uint64_t last_request = 0;
  int unanswered = 0;
  std::vector<std::uint64_t> granted;
  std::vector<LeaseId> unsent;
  Fd last_received;
};

class Run {
 public:
  Run(std::span<const std::uint8_t> bytes, const std::filesystem::path& record)
      : script_(bytes), record_(record), daemon_(std::make_unique<Daemon>(record)) {}

  void Play() {
    const std::ptrdiff_t fds = CountFds();
    while (!script_.ended()) {
      Step();
      Schedule();
      CheckInvariants(ledger());
      for (const Pool& pool : ledger().pools()) {
        Require(pool.usage().leased + pool.usage().idle <= kLimit, "a pool is past its limit");
      }
    }
    EndEverything();
    Until("an fd has leaked, or a slab is never freed", [&] {
      return ledger().pools()[0].usage().idle + ledger().pools()[1].usage().idle == 0 &&
             CountFds() == fds;
    });
    CheckEmpty(ledger());
  }

 private:
  const Ledger& ledger() const { return daemon_->engine.ledger(); }

  void Step() {
    const unsigned dice = script_.Below(256);
    const std::size_t who = dice % clients_.size();
    Client& client = clients_[who];
    if (dice >= 252) return Restart();
    if (dice >= 232) return OperatorActs();
    if (dice >= 224) return Die(client);
    if (dice >= 216) return Disconnect(client);
    if (!client.calls || dice >= 212) Connect(who);
    if (!client.calls) return;
    // Bytes that follow a request are parsed as more of its fields.
    std::string payload;
    if (dice < 204) {
      payload =
          script_.Request(++client.last_request, client.granted, client.token).SerializeAsString();
    }
    if (dice >= 196) payload += script_.Text();
    const unsigned flaw = script_.Below(64);
    Handle(client, {payload, Attachment(client), flaw == 62, flaw == 63});
  }

  Fd Attachment(const Client& client) {
    switch (script_.Below(8)) {
      case 4:
        return OpenNull(script_.OneOf({O_RDWR, O_RDONLY, O_PATH}));
      case 5:
        return HostDevice()->CreateSlab(kPage);
      case 6:
      case 7:
        return client.last_received ? Copy(client.last_received.get()) : NewPacketSocket();
      default:
        return {};
    }
  }

  void Connect(std::size_t who) {
    Client& client = clients_[who];
    if (!client.life) client.life = Fd(CheckErrno(::eventfd(0, 0), "cannot create an eventfd"));
    // A restarted daemon looks for these processes. Pid 0 is one that it cannot see.
    const std::array pids = {::getpid(), ::getppid(), ::getpid(), 0};
    const bool replaces = client.calls && client.calls->has_session();
    if (!replaces) Disconnect(client);
    auto calls = std::make_unique<SessionCalls>(
        daemon_->engine, daemon_->registry,
        Peer{{pids[who], kTenants[who]}, Copy(client.life.get())},
        [this, who](const Outgoing& message) { Receive(who, message); },
        [&client] { client.calls.reset(); });
    v1::SessionRequest request;
    const bool greets = replaces || !script_.OneIn(16);
    request.mutable_hello()->set_protocol_version(1);
    request.mutable_hello()->set_session_token(client.token);
    if (greets) {
      const std::string hello = request.SerializeAsString();
      Packet packet{hello};
      ++client.unanswered;
      calls->Handle(packet);
      Require(!client.calls, "a second connection did not evict the first");
    }
    if (calls->ended()) return;
    client.calls = std::move(calls);
    request.mutable_open_pool()->set_pool("GPU-0");
    if (!script_.OneIn(8)) Handle(client, {request.SerializeAsString(), OpenNull(O_RDWR)});
  }

  void Handle(Client& client, Packet packet) {
    ++client.unanswered;
    client.calls->Handle(packet);
    daemon_->engine.slabs().Discard(std::move(packet.fd));
    if (client.calls->ended()) Disconnect(client);
  }

  void Receive(std::size_t who, const Outgoing& message) {
    Client& client = clients_[who];
    const v1::SessionReply& reply = message.reply;
    Require(--client.unanswered >= 0, "a request was answered twice");
    v1::SessionReply parsed;
    const std::string payload = reply.SerializeAsString();
    Require(payload.size() <= kMaxPacketBytes && parsed.ParseFromString(payload),
            "a reply cannot be sent or read");
    if (reply.has_welcome()) client.token = reply.welcome().session_token();
    if (reply.has_grant()) client.granted.push_back(reply.grant().lease_id());
    try {
      Fd copy;
      const int fd = message.FindFd(daemon_->engine, copy);
      Require(fd >= 0 || message.attachment == Outgoing::Attachment::kNone, "a reply lacks its fd");
      if (fd < 0) return;
      client.last_received = Copy(fd);
      if (reply.has_grant()) CheckIsolation(who, message.lease, fd);
    } catch (const Failure&) {
      if (reply.has_grant()) client.unsent.push_back(message.lease);
    }
  }

  // A host slab is known by its inode, which the kernel does not use again.
  void CheckIsolation(std::size_t who, LeaseId id, int fd) {
    const Lease& lease = ledger().FindLease(id);
    Require(shared_ || lease.tenant == kTenants[who], "a grant is of another tenant's lease");
    if (lease.pool != PoolId{0}) return;
    struct stat file{};
    CheckErrno(::fstat(fd, &file), "cannot inspect a slab");
    Require(static_cast<Bytes>(file.st_size) == lease.size, "a slab is not of its lease's size");
    Require(owners_.try_emplace(file.st_ino, lease.tenant).first->second == lease.tenant,
            "a slab has passed to another tenant");
  }

  void Disconnect(Client& client) {
    if (client.calls) client.calls->Disconnected();
    client.calls.reset();
  }

  void Die(Client& client) {
    if (client.life) ::eventfd_write(client.life.get(), 1);
    Turn();
    Disconnect(client);
    Require(client.unanswered == 0, "a request was never answered");
    client = {};
  }

  void OperatorActs() {
    const PoolId pool{script_.OneIn(3)};
    const std::string tenant = kTenants[script_.Below(kTenants.size())];
    const unsigned dice = script_.Below(7);
    const unsigned number = script_.Below(24);
    try {
      if (dice == 0) {
        daemon_->engine.Request(OperatorRequest{pool, script_.Size(), tenant, number % 2 ? "a" : "",
                                                std::chrono::hours(1)},
                                [this](Engine::Answer /*answer*/) { --operator_unanswered_; });
        ++operator_unanswered_;
        return;
      }
      shared_ |= dice == 1;
      daemon_->engine.Apply([&](Ledger& ledger) {
        if (dice == 1) ledger.SetShare("uid:2", tenant, number % 3 != 0);
        if (dice == 2) ledger.SetQuota(pool, tenant, number % 8 * kPage);
        if (dice == 3) ledger.SetQuota(pool, tenant, std::nullopt);
        if (dice == 4) ledger.SetState(pool, static_cast<PoolState>(1 + number % 3));
        if (dice == 5) ledger.Revoke(LeaseId{number});
        if (dice == 6) ledger.Release(LeaseId{number});
      });
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): operators are refused too.
    }
  }

  void Restart() {
    std::map<LeaseId, Bytes> held;
    for (const auto& [id, lease] : ledger().leases()) {
      if (!lease.holds.empty()) held.emplace(id, lease.size);
    }
    for (Client& client : clients_) {
      client.calls.reset();
      client.unanswered = 0;
    }
    daemon_.reset();
    daemon_ = std::make_unique<Daemon>(record_);
    for (const auto& [id, size] : held) {
      Require(ledger().leases().contains(id) && ledger().FindLease(id).size == size,
              "a restart has lost a live holder's lease");
    }
  }

  void EndEverything() {
    for (Client& client : clients_) Die(client);
    // Those that were restored are watched by the pid of a process that goes on.
    while (!ledger().sessions().empty())
      daemon_->registry.Goodbye(ledger().sessions().begin()->first);
    daemon_->engine.Apply([](Ledger& ledger) {
      for (const PoolId pool : {PoolId{0}, PoolId{1}}) ledger.SetState(pool, PoolState::kClosed);
    });
  }

  // Lets the workers finish, so that a run does the same each time.
  void Schedule() {
    Until("a request is neither answered nor waiting", [this] {
      int unanswered = operator_unanswered_;
      for (Client& client : clients_) {
        for (const LeaseId id : std::exchange(client.unsent, {})) {
          if (client.calls) client.calls->TakeBack(id);
        }
      }
      for (const Client& client : clients_) unanswered += client.unanswered;
      return unanswered == std::ssize(ledger().waiters());
    });
  }

  void Until(const char* otherwise, const auto& done) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (!done()) {
      Require(std::chrono::steady_clock::now() < deadline, otherwise);
      std::this_thread::sleep_for(std::chrono::microseconds(20));
      Turn();
    }
  }

  void Turn() {
    daemon_->loop.Post([this] { daemon_->loop.Stop(); });
    daemon_->loop.Run();
  }

  Script script_;
  const std::filesystem::path record_;
  std::unique_ptr<Daemon> daemon_;
  std::array<Client, kTenants.size()> clients_;
  int operator_unanswered_ = 0;
  bool shared_ = false;
  std::map<ino_t, std::string> owners_;
};

}  // namespace
}  // namespace commpool::daemon

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const commpool::daemon::Logging logging("error");
  static const commpool::testing::TempDir dir;
  const std::filesystem::path record = dir.path() / "record";
  std::filesystem::remove(record);
  commpool::daemon::Run({data, size}, record).Play();
  return 0;
}
