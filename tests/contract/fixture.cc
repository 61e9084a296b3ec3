#include "tests/contract/fixture.h"

#include <cstdlib>
#include <filesystem>

namespace commpool::testing {

Trainer::Trainer(const DaemonView& daemon, Rank* rank)
    : rank_(rank),
      device_(OnGpu() ? PlaceRank(index(), size()) : 0),
      session_(Session::Connect(daemon.dir())) {}

GroupOptions Trainer::Options(Registration registration) const {
  return {.name = "contract",
          .device = device_.name(),
          .rank = index(),
          .size = size(),
          .registration = OnGpu() ? registration : Registration::kNone,
          .check = !OnGpu() && size() > 1,
          .exchange = rank_ != nullptr ? rank_->NewExchange() : Exchange(),
          .timeout = Seconds(30)};
}

NcclCommunicator& Trainer::NewCommunicator(NcclCommunicator::Calls calls) {
  ncclUniqueId id = index() == 0 ? NewNcclId() : ncclUniqueId{};
  if (rank_ != nullptr) id = rank_->Gather(id)[0];
  return communicators_.emplace_back(device_.context(), id, index(), size(), calls);
}

NcclCommunicator* Trainer::Connect(Group& group) {
  if (!OnGpu()) return nullptr;
  NcclCommunicator& communicator = NewCommunicator();
  group.AddCommunicator(communicator.get(), Cat("communicator ", communicators_.size()));
  return &communicator;
}

void Contract::StartDaemon(std::vector<std::string> flags, Environment environment) {
  if (InRank()) {
    daemon_.emplace(std::getenv("COMMPOOL_DIR"));
  } else {
    daemon_.emplace(daemon_process_.emplace(std::move(flags), std::move(environment)).dir());
  }
}

const DaemonView& Contract::daemon() {
  if (!daemon_) StartDaemon();
  return *daemon_;
}

Trainer& Contract::trainer() {
  if (!trainer_) trainer_.emplace(daemon(), nullptr);
  return *trainer_;
}

void Contract::InTwoRanks(const std::function<void(Trainer&)>& body,
                          const std::vector<int>& statuses) {
  const auto as_rank = [&](Rank& rank) {
    body(trainer_.emplace(daemon(), &rank));
    ExpectNothingLeftInThisProcess();
  };
  EXPECT_EQ(RunRanks(2, {{"COMMPOOL_DIR", daemon().dir()}}, as_rank), statuses);
}

void Contract::TearDown() {
  // While the session lives, since its end would return whatever the groups had forgotten.
  if (daemon_) {
    EXPECT_TRUE(WaitUntil([&] { return daemon_->LeasedBytes() == 0; })) << daemon_->Ctl({"leases"});
  }
  ExpectNothingLeftInThisProcess();
}

std::map<std::string, std::int64_t> Contract::Resources() {
  std::map<std::string, std::int64_t> resources;
  if (OnSim()) {
    for (const char* name : {"handles", "mappings", "events", "streams", "contexts"}) {
      resources[name] = sim::Count(name);
    }
  }
  // A real driver keeps fds of its own.
  if (OnSim() || !OnGpu()) {
    resources["fds"] = std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  }
  return resources;
}

void Contract::ExpectNothingLeftInThisProcess() {
  if (OnSim()) sim::ClearFaults();
  trainer_.reset();
  EXPECT_EQ(Resources(), resources_before_);
  if (OnSim()) {
    EXPECT_EQ(sim::TakeViolations(), "");
  }
}

std::vector<Registration> EachRegistration::Modes() {
  if (!OnGpu()) return {Registration::kNone};
  return {Registration::kLocal, Registration::kSymmetric};
}

std::string EachRegistration::Name(const ::testing::TestParamInfo<Registration>& info) {
  if (info.param == Registration::kNone) return "None";
  return info.param == Registration::kLocal ? "Local" : "Symmetric";
}

std::int64_t EachRegistration::RegisterCalls() {
  return sim::Count(GetParam() == Registration::kLocal ? "ncclCommRegister"
                                                       : "ncclCommWindowRegister");
}

// Where NCCL has no windows, a symmetric group's slabs are registered locally.
std::int64_t EachRegistration::DeregisterCalls() {
  return sim::Count("ncclCommDeregister") + sim::Count("ncclCommWindowDeregister");
}

}  // namespace commpool::testing
