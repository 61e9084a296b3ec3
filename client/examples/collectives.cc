// An NCCL all-gather and reduce-scatter between two processes, from leased, registered buffers.
//
//   commpoolctl run -- collectives [--local | --symmetric]
//
// It takes two GPUs if there are two, and otherwise shares one.
#include <cuda.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "commpool/commpool.hpp"

namespace {

constexpr int kRanks = 2;
constexpr int kSteps = 3;
constexpr std::size_t kShard = 1 << 20;  // Floats.
constexpr std::size_t kShardBytes = kShard * sizeof(float);

using Pipe = std::array<int, 2>;

void Check(bool ok, const std::string& what) {
  if (!ok) throw std::runtime_error(what);
}

void Check(CUresult result) {
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  Check(result == CUDA_SUCCESS, name != nullptr ? name : "an unknown CUDA error");
}

void Check(ncclResult_t result) { Check(result == ncclSuccess, ncclGetErrorString(result)); }

// Returns this rank's device, with its primary context current.
CUdevice TakeGpu(int rank) {
  int gpus = 0;
  Check(cuInit(0));
  Check(cuDeviceGetCount(&gpus));
  if (gpus < kRanks) {
    // NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
    setenv("NCCL_HOSTID", ("rank-" + std::to_string(rank)).c_str(), 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_MNNVL_ENABLE", "0", 1);
  }
  CUdevice device = 0;
  CUcontext context = nullptr;
  Check(cuDeviceGet(&device, rank % gpus));
  Check(cuDevicePrimaryCtxRetain(&context, device));
  Check(cuCtxSetCurrent(context));
  return device;
}

// Rank 0 draws the communicator's id, and passes it to rank 1.
ncclComm_t NewCommunicator(int rank, const Pipe& ids) {
  ncclUniqueId id{};
  if (rank == 0) Check(ncclGetUniqueId(&id));
  const ssize_t passed = rank == 0 ? write(ids[1], &id, sizeof id) : read(ids[0], &id, sizeof id);
  Check(passed == sizeof id, "cannot pass NCCL's id");
  ncclComm_t communicator = nullptr;
  Check(ncclCommInitRank(&communicator, kRanks, id, rank));
  return communicator;
}

// Whole numbers, so that their sums are exact.
float Value(int step, std::size_t index) { return static_cast<float>(index % 1009 + step); }

CUdeviceptr Address(const commpool::Buffer& buffer) {
  return reinterpret_cast<CUdeviceptr>(buffer.data());
}

std::vector<float> Download(const commpool::Buffer& buffer, CUstream stream) {
  std::vector<float> values(buffer.size() / sizeof(float));
  Check(cuMemcpyDtoHAsync(values.data(), Address(buffer), buffer.size(), stream));
  Check(cuStreamSynchronize(stream));
  return values;
}

void Step(int step, int rank, commpool::Group& group, ncclComm_t communicator, CUstream stream) {
  std::vector<float> mine(kShard);
  for (std::size_t i = 0; i < kShard; ++i) mine[i] = Value(step, rank * kShard + i);

  // Neither acquiring nor releasing calls the daemon or NCCL, or waits for the GPU.
  commpool::Buffer shard = group.Acquire(kShardBytes, stream);
  const commpool::Buffer whole = group.Acquire(kRanks * kShardBytes, stream);
  Check(cuMemcpyHtoDAsync(Address(shard), mine.data(), kShardBytes, stream));
  Check(ncclAllGather(shard.data(), whole.data(), kShard, ncclFloat, communicator, stream));
  shard.Release();  // Safe already: the memory's next user comes after the all-gather.

  const commpool::Buffer sum = group.Acquire(kShardBytes, stream);
  Check(ncclReduceScatter(whole.data(), sum.data(), kShard, ncclFloat, ncclSum, communicator,
                          stream));

  const std::vector<float> gathered = Download(whole, stream);
  for (std::size_t i = 0; i < gathered.size(); ++i) {
    if (gathered[i] != Value(step, i)) throw std::runtime_error("the all-gather is wrong");
  }
  const std::vector<float> summed = Download(sum, stream);
  for (std::size_t i = 0; i < summed.size(); ++i) {
    if (summed[i] != kRanks * mine[i]) throw std::runtime_error("the reduce-scatter is wrong");
  }
}

void RunRank(int rank, commpool::Registration registration, const Pipe& ids) {
  const CUdevice device = TakeGpu(rank);
  CUstream stream = nullptr;
  Check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  ncclComm_t communicator = NewCommunicator(rank, ids);
  ncclComm_t exchange = NewCommunicator(rank, ids);  // For the ranks to agree over.

  {
    commpool::Session session = commpool::Session::Connect();
    commpool::Group group = session.OpenGroup({.name = "collectives",
                                               .device = "cuda:" + std::to_string(device),
                                               .rank = rank,
                                               .size = kRanks,
                                               .registration = registration,
                                               .exchange_communicator = exchange,
                                               .timeout = commpool::Seconds(60)});
    group.AddCommunicator(communicator, "world");
    group.Reserve((1 + kRanks) * kShardBytes);  // Leases one slab, and registers it.

    for (int step = 0; step < kSteps; ++step) {
      Step(step, rank, group, communicator, stream);
      group.MarkStep();
    }

    const commpool::Stats stats = group.stats();
    std::printf("rank %d: %d steps right; %ju buffers from %ju MiB, registrations: %ju, slab %s\n",
                rank, kSteps, stats.acquires, stats.registered_bytes >> 20, stats.registrations,
                stats.deposited_slabs > 0 ? "deposited by this rank" : "made by the daemon");
    group.Close();  // Deregisters, so it comes before the communicators go.
  }

  Check(ncclCommDestroy(exchange));
  Check(ncclCommDestroy(communicator));
  Check(cuStreamDestroy(stream));
  Check(cuDevicePrimaryCtxRelease(device));
}

// Starts the ranks before anything touches CUDA, which does not survive a fork. If one fails, the
// other would wait for it in NCCL, so it is stopped.
int Launch(commpool::Registration registration) {
  Pipe ids{};
  Check(pipe(ids.data()) == 0, "cannot create a pipe");
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    const pid_t pid = fork();
    Check(pid >= 0, "cannot fork");
    if (pid == 0) {
      RunRank(rank, registration, ids);
      return 0;
    }
    ranks.push_back(pid);
  }
  bool failed = false;
  for (int status = 0; !ranks.empty();) {
    std::erase(ranks, wait(&status));
    failed |= status != 0;
    if (failed && !ranks.empty()) kill(ranks.front(), SIGKILL);
  }
  return failed ? 1 : 0;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argc > 1 ? argv[1] : "--local";
  Check(argc <= 2 && (mode == "--local" || mode == "--symmetric"),
        "usage: collectives [--local | --symmetric]");
  return Launch(mode == "--local" ? commpool::Registration::kLocal
                                  : commpool::Registration::kSymmetric);
} catch (const std::exception& error) {
  std::fprintf(stderr, "collectives: %s\n", error.what());
  return 1;
}
