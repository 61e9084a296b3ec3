// The fixture of the contract suite. Every test has a daemon of its own, and ends by checking that
// nothing leaked and that the simulated driver saw no rule broken.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "commpool/commpool.hpp"
#include "tests/contract/backend.h"
#include "tests/sim/control.h"
#include "tests/support/daemon_process.h"
#include "tests/support/errors.h"
#include "tests/support/nccl_communicator.h"
#include "tests/support/ranks.h"

#define SKIP_UNLESS_GPU() \
  if (!OnGpu()) GTEST_SKIP() << "needs a GPU, real or simulated"
#define SKIP_UNLESS_SIM() \
  if (!OnSim()) GTEST_SKIP() << "needs the simulated driver's controls"

namespace commpool::testing {

inline constexpr std::uint64_t kMiB = 1 << 20;
inline constexpr Seconds kLong{60};  // For a wait that is meant to succeed.

// What one rank of a trainer has before it opens a group.
class Trainer {
 public:
  // `rank` is null for a trainer that is alone.
  Trainer(const DaemonView& daemon, Rank* rank);

  int index() const { return rank_ != nullptr ? rank_->index() : 0; }
  int size() const { return rank_ != nullptr ? rank_->size() : 1; }
  Rank& rank() const { return *rank_; }
  const Device& device() const { return device_; }
  Session& session() { return session_; }

  // The host has no registration, so there the ranks are made to agree by `check` instead.
  GroupOptions Options(Registration registration = Registration::kDefault) const;
  Group Open(Registration registration = Registration::kDefault) {
    return session_.OpenGroup(Options(registration));
  }

  // Over all the ranks, and so collective. It lives as long as the trainer. REQUIRES: OnGpu().
  NcclCommunicator& NewCommunicator(
      NcclCommunicator::Calls calls = NcclCommunicator::Calls::kBlocking);

  // Adds a new communicator to `group` on a GPU. Returns null on the host.
  NcclCommunicator* Connect(Group& group);

  Buffer Acquire(Group& group, std::uint64_t size) const {
    return group.Acquire(size, device_.stream_handle());
  }

 private:
  Rank* rank_;
  Device device_;
  Session session_;
  std::list<NcclCommunicator> communicators_;
};

class Contract : public ::testing::Test {
 protected:
  // For a test that needs other flags. It comes before any use of daemon().
  void StartDaemon(std::vector<std::string> flags = {}, Environment environment = {});
  const DaemonView& daemon();

  // A trainer that is alone, in this process.
  Trainer& trainer();

  // Runs `body` in two processes. `statuses` is how they are to end.
  void InTwoRanks(const std::function<void(Trainer&)>& body,
                  const std::vector<int>& statuses = {0, 0});

  void TearDown() override;

 private:
  static std::map<std::string, std::int64_t> Resources();
  void ExpectNothingLeftInThisProcess();

  std::map<std::string, std::int64_t> resources_before_ = Resources();
  std::optional<DaemonProcess> daemon_process_;
  std::optional<DaemonView> daemon_;
  std::optional<Trainer> trainer_;
};

// Each test runs once in each mode that registers. On the host the modes are all alike.
class EachRegistration : public Contract, public ::testing::WithParamInterface<Registration> {
 public:
  static std::vector<Registration> Modes();
  static std::string Name(const ::testing::TestParamInfo<Registration>& info);

 protected:
  // The simulated NCCL's counts, whichever calls the mode uses.
  static std::int64_t RegisterCalls();
  static std::int64_t DeregisterCalls();
};

}  // namespace commpool::testing
