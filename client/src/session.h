// The client's side of session.proto.
#pragma once

#include <atomic>
#include <condition_variable>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "client/src/channel.h"
#include "common/bytes.h"

namespace commpool::client {

enum class LeaseId : std::uint64_t {};

enum class Origin { kDaemon, kClient };

// The numbers are those of commpool_registration and of session.proto.
enum class Mode { kNone = 1, kLocal = 2, kSymmetric = 3 };

struct GroupLabel {
  std::uint64_t id = 0;
  std::string name;
  std::string job;
  int rank = 0;
  int size = 1;
};

struct PoolInfo {
  std::string name;
  Bytes granularity = 0;
  Bytes limit = 0;
};

struct SlabReturn {
  LeaseId lease;
  bool unclean;
};

struct Grant {
  LeaseId lease;
  PrivateFd fd;  // Empty for Origin::kClient, or if this process had no fd to spare.
};

// One connection to the daemon, with the thread that keeps its leases alive. Thread-safe.
class Session {
 public:
  explicit Session(const std::filesystem::path& dir);
  ~Session();

  std::uint64_t daemon_id() const { return daemon_id_; }

  // Shows the daemon an fd of the device where it asks for one.
  PoolInfo OpenPool(const std::string& name);

  // The leases in `trade` end first, even if the new one is refused.
  Grant Lease(const std::string& pool, Bytes size, const GroupLabel& group, Origin origin,
              std::span<const SlabReturn> trade, Seconds timeout);
  void Deposit(LeaseId lease, int fd);
  void AnnounceRegistration(LeaseId lease, Mode mode, std::span<const std::string> communicators);
  void Release(std::span<const SlabReturn> slabs);

  // False once the daemon is gone.
  bool reachable() const { return !channel_.IsShut(); }

  // Changes whenever the set of revoked leases does. Cheap enough for every acquire.
  unsigned revocations() const { return revocations_.load(std::memory_order_relaxed); }
  bool IsRevoked(LeaseId lease);

 private:
  void Greet();
  void KeepAlive();
  void Beat();

  Channel channel_;
  std::uint64_t daemon_id_ = 0;
  Seconds beat_interval_{};
  std::atomic<unsigned> revocations_{0};

  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::vector<std::uint64_t> revoked_;  // Sorted.
  std::thread heartbeat_;
};

}  // namespace commpool::client
