// Sends and receives, and the collectives that are made of them. Those of one group run together.
// A send does not wait for its receive, so a deadlock that only such a wait would cause is not
// seen.
#include <algorithm>
#include <map>
#include <utility>

#include "tests/sim/nccl/communicator.h"
#include "tests/sim/nccl/numbers.h"

namespace commpool::sim {
namespace {

struct Transfer {
  int peer;
  Range range;
  bool sends;
  std::span<std::byte> bytes;
};

struct Batch {
  Communicator* communicator;
  std::vector<Transfer> transfers;
  bool begun = false;

  bool operator()() {
    Mesh& mesh = *communicator->mesh;
    if (!std::exchange(begun, true)) {
      for (const Transfer& transfer : transfers) {
        const auto kind = transfer.sends ? Message::Kind::kSend : Message::Kind::kReceive;
        mesh.Send(transfer.peer, {.kind = kind},
                  transfer.bytes.first(transfer.sends ? transfer.range.size : 0));
      }
      std::erase_if(transfers, [](const Transfer& transfer) { return transfer.sends; });
    }
    for (; !transfers.empty(); transfers.erase(transfers.begin())) {
      const Transfer& transfer = transfers.front();
      Mesh::Peer& peer = mesh.Receive()[transfer.peer];
      if (peer.sends.empty()) {
        if (peer.gone) communicator->async_error = ncclRemoteError;
        return false;
      }
      if (peer.sends.front().bytes.size() == transfer.range.size) {
        std::ranges::copy(peer.sends.front().bytes, transfer.bytes.begin());
      } else {
        NoteViolation("a send and its receive differ in size");
      }
      peer.sends.pop_front();
    }
    return true;
  }
};

thread_local int group_depth = 0;

auto& Grouped() {
  thread_local std::map<std::pair<ncclComm_t, CUstream>, std::vector<Transfer>> grouped;
  return grouped;
}

void StartGrouped() {
  if (group_depth > 0) return;
  for (auto& [where, transfers] : std::exchange(Grouped(), {})) {
    const std::shared_ptr<Communicator> communicator = Ready(where.first);
    const Launch launch = [communicator, transfers = std::move(transfers)] {
      Batch batch{communicator.get(), transfers};
      std::vector<Range> touches;
      std::size_t bytes = 0;
      for (Transfer& transfer : batch.transfers) {
        transfer.bytes = Access(
            communicator->gpu, transfer.range,
            transfer.sends ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        touches.push_back(transfer.range);
        bytes += transfer.range.size;
      }
      Work work = Operation(communicator, bytes, std::move(batch));
      work.touches = std::move(touches);
      return work;
    };
    Stream& stream = StreamFor(*communicator, where.second);
    InDriver([&] { Submit(stream, launch); });
  }
}

// One call's transfers, of `count` elements each.
class Transfers {
 public:
  Transfers(ncclComm_t comm, CUstream stream, std::size_t count, int type)
      : communicator_(*Ready(comm)),
        size_(count * SizeOf(type)),
        grouped_(Grouped()[{comm, stream}]) {}

  int rank() const { return communicator_.rank; }
  int ranks() const { return communicator_.size; }

  void Send(int peer, const void* parts, int part = 0) { Add(peer, parts, part, true); }
  void Receive(int peer, void* parts, int part = 0) { Add(peer, parts, part, false); }

 private:
  void Add(int peer, const void* parts, int part, bool sends) {
    Require(peer >= 0 && peer < ranks(), ncclInvalidArgument, "no rank ", peer);
    grouped_.push_back({peer, {reinterpret_cast<CUdeviceptr>(parts) + part * size_, size_}, sends});
  }

  const Communicator& communicator_;
  std::size_t size_;
  std::vector<Transfer>& grouped_;
};

ncclResult_t EnterTransfers(const char* function, ncclComm_t comm, CUstream stream,
                            std::size_t count, int type,
                            const std::function<void(Transfers&)>& add) {
  return LaunchNccl(function, [&] {
    Transfers transfers(comm, stream, count, type);
    add(transfers);
    StartGrouped();
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  return EnterNccl(__func__, [] { ++group_depth; });
}

ncclResult_t ncclGroupEnd() {
  return LaunchNccl(__func__, [] {
    Require(group_depth > 0, ncclInvalidUsage, "no group was started");
    --group_depth;
    StartGrouped();
  });
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return EnterTransfers(__func__, comm, stream, count, datatype,
                        [&](Transfers& all) { all.Send(peer, sendbuff); });
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return EnterTransfers(__func__, comm, stream, count, datatype,
                        [&](Transfers& all) { all.Receive(peer, recvbuff); });
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return EnterTransfers(__func__, comm, stream, count, datatype, [&](Transfers& all) {
    for (int peer = 0; peer < all.ranks(); ++peer) {
      all.Send(peer, sendbuff, peer);
      all.Receive(peer, recvbuff, peer);
    }
  });
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return EnterTransfers(__func__, comm, stream, count, datatype, [&](Transfers& all) {
    all.Send(root, sendbuff);
    if (all.rank() != root) return;
    for (int peer = 0; peer < all.ranks(); ++peer) all.Receive(peer, recvbuff, peer);
  });
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
  return EnterTransfers(__func__, comm, stream, count, datatype, [&](Transfers& all) {
    all.Receive(root, recvbuff);
    if (all.rank() != root) return;
    for (int peer = 0; peer < all.ranks(); ++peer) all.Send(peer, sendbuff, peer);
  });
}

}  // extern "C"
}  // namespace commpool::sim
