// Simulated collectives. When its stream reaches one, a rank sends its input to every rank; once
// it has all the inputs it checks that the ranks agree, and computes its own output.
#include <algorithm>
#include <utility>

#include "tests/sim/nccl/communicator.h"
#include "tests/sim/nccl/numbers.h"

namespace commpool::sim {
namespace {

using Kind = Signature::Kind;

// Returns null if the ranks agree.
const char* Disagreement(const Message& mine, const Message& theirs) {
  if (mine.signature != theirs.signature) return "the ranks run different collectives";
  if (mine.input.registered != theirs.input.registered ||
      mine.output.registered != theirs.output.registered) {
    return "the ranks mix registered and unregistered buffers";
  }
  if (mine.input != theirs.input || mine.output != theirs.output) {
    return "the ranks' buffers are at different window offsets";
  }
  return nullptr;
}

bool Reduces(const Signature& signature) {
  return signature.kind != Kind::kAllGather && signature.kind != Kind::kBroadcast;
}

// As in NCCL's sym_kernels.cc.
bool RunsSymmetric(const Message& message) {
  const Signature& signature = message.signature;
  const bool any_output = signature.kind == Kind::kReduceScatter && NcclVersion() >= 22902;
  if (message.input.registered != Registered::kWindow ||
      (message.output.registered != Registered::kWindow && !any_output)) {
    return false;
  }
  if (signature.kind != Kind::kReduceScatter && signature.kind != Kind::kAllReduce) {
    return signature.kind == Kind::kAllGather;
  }
  const int type = signature.type;
  const bool sums =
      signature.reduction == ncclSum || (signature.reduction == ncclAvg && NcclVersion() >= 23003);
  return sums && !signature.factor &&
         (type == ncclFloat32 || type == ncclFloat16 || type == ncclBfloat16);
}

// As in NCCL's register/coll_reg.cc, on hardware that has every algorithm. A window is a local
// registration too.
bool CanUseRegistration(const Communicator& communicator, const Message& message) {
  if (RunsSymmetric(message)) return true;
  const Signature& signature = message.signature;
  return message.input.registered != Registered::kNo &&
         message.output.registered != Registered::kNo && communicator.peer_access &&
         Setting("NCCL_CUMEM_ENABLE") != "0" && signature.reduction != ncclAvg && !signature.factor;
}

struct Collective {
  Communicator* communicator;
  Message message;
  std::span<std::byte> input;
  std::span<std::byte> output;
  bool sent = false;

  bool operator()() {
    if (!std::exchange(sent, true)) communicator->mesh->Broadcast(message, input);
    std::vector<Mesh::Peer>& peers = communicator->mesh->Receive();
    bool all_here = true;
    for (const Mesh::Peer& peer : peers) {
      if (!peer.inputs.empty()) continue;
      all_here = false;
      // As on a GPU, the stream stays stuck until the communicator is aborted.
      if (peer.gone) communicator->async_error = ncclRemoteError;
    }
    if (!all_here) return false;
    std::vector<Mesh::Input> inputs;
    for (Mesh::Peer& peer : peers) {
      inputs.push_back(std::move(peer.inputs.front()));
      peer.inputs.pop_front();
    }
    Compute(inputs);
    communicator->mesh->Broadcast({.kind = Message::Kind::kDone});
    return true;
  }

  void Compute(const std::vector<Mesh::Input>& inputs) const {
    for (const Mesh::Input& theirs : inputs) {
      if (const char* what = Disagreement(message, theirs.message)) {
        NoteViolation(what);
        communicator->async_error = ncclInvalidUsage;
        std::ranges::fill(output, std::byte{0xff});
        return;
      }
    }
    const bool registered = CanUseRegistration(*communicator, message);
    ++Counter(registered ? "registered_collectives" : "unregistered_collectives");
    const Signature& signature = message.signature;
    if (Reduces(signature)) {
      const bool scatters = signature.kind == Kind::kReduceScatter;
      return Reduce(signature, RunsSymmetric(message), inputs,
                    scatters ? communicator->rank * output.size() : 0, output);
    }
    // Only the root of a broadcast has an input.
    auto to = output.begin();
    for (const Mesh::Input& theirs : inputs) to = std::ranges::copy(theirs.bytes, to).out;
  }
};

// Also notes that the communicator's next collective uses the registration.
Placement Place(Communicator& communicator, Range range) {
  for (auto& [key, registration] : communicator.registrations) {
    if (registration.kind == Registered::kNo || !registration.range.Contains(range)) continue;
    const Mapping* mapping = FindMapping(range);
    if (registration.last_collective == 0 && communicator.peer_access && mapping != nullptr) {
      communicator.mesh->Share(reinterpret_cast<std::int64_t>(key), mapping->allocation->fd());
    }
    registration.last_collective = communicator.collectives + 1;
    if (registration.kind == Registered::kLocal) return {Registered::kLocal};
    return {Registered::kWindow, registration.window, range.address - registration.range.address};
  }
  return {};
}

// In a capture NCCL registers a buffer by itself. If the export is refused it copies, but keeps the
// handle that it has retained.
void RegisterForGraph(const Communicator& communicator, Range range) {
  const Mapping* mapping = FindMapping(range);
  if (Setting("NCCL_GRAPH_REGISTER") == "0" || communicator.size == 1 ||
      !communicator.peer_access || mapping == nullptr || mapping->legacy ||
      mapping->allocation->CanBeExported(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)) {
    return;
  }
  Immortal<std::vector<std::shared_ptr<Allocation>>>().push_back(mapping->allocation);
  ++Counter("leaked_handles");
}

void Start(Signature signature, const void* from, void* to, ncclComm_t handle, CUstream on) {
  const std::shared_ptr<Communicator> communicator = Ready(handle);
  Stream& stream = StreamFor(*communicator, on);
  if (const auto found = communicator->factors.find(signature.reduction);
      found != communicator->factors.end()) {
    signature.reduction = ncclSum;
    signature.factor = found->second;
  }
  Require(signature.reduction >= 0 && signature.reduction < ncclNumOps, ncclInvalidArgument,
          "no such reduction");
  Require(
      !Reduces(signature) || (signature.type != ncclFloat8e4m3 && signature.type != ncclFloat8e5m2),
      ncclInvalidArgument, "reducing 8-bit floats is not simulated");
  if (signature.count == 0) return;
  const Kind kind = signature.kind;
  const std::size_t shard = signature.count * SizeOf(signature.type);
  const std::size_t whole = shard * communicator->size;
  // What a rank that is not the root lacks may be any address.
  const bool is_root = communicator->rank == signature.root;
  const bool reads = is_root || kind != Kind::kBroadcast;
  const bool writes = is_root || kind != Kind::kReduce;
  const Range input{reinterpret_cast<CUdeviceptr>(reads ? from : to),
                    kind == Kind::kReduceScatter ? whole : shard};
  const Range output{reinterpret_cast<CUdeviceptr>(writes ? to : from),
                     kind == Kind::kAllGather ? whole : shard};

  // In place, the shard lies at a different offset on each rank. Only the whole is compared.
  const bool in_place = input.Overlaps(output);
  const Range small = input.size <= output.size ? input : output;
  const Range large = input.size <= output.size ? output : input;
  const std::size_t own = small.size == large.size ? 0 : communicator->rank * shard;
  Require(!in_place || small.address == large.address + own, ncclInvalidArgument,
          "the buffers overlap, but not as an in-place collective's do");
  if (stream.captured.capture) RegisterForGraph(*communicator, large);

  const Launch launch = [=] {
    Require(communicator->mesh.has_value(), CUDA_ERROR_INVALID_VALUE,
            "the graph's communicator was destroyed or aborted");
    Collective collective{communicator.get(),
                          {.kind = Message::Kind::kInput, .signature = signature}};
    const int gpu = communicator->gpu;
    if (reads) collective.input = Access(gpu, input, CU_MEM_ACCESS_FLAGS_PROT_READ);
    if (writes) collective.output = Access(gpu, output, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    collective.message.input = Place(*communicator, in_place ? large : input);
    collective.message.output = Place(*communicator, in_place ? large : output);
    ++communicator->collectives;
    Work work = Operation(communicator, large.size, collective);
    work.touches = {input, output};
    return work;
  };
  InDriver([&] { Submit(stream, launch); });
}

}  // namespace

extern "C" {

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return LaunchNccl(__func__, [&] {
    Start({Kind::kAllGather, sendcount, datatype}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return LaunchNccl(__func__, [&] {
    Start({Kind::kReduceScatter, recvcount, datatype, op}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return LaunchNccl(__func__, [&] {
    Start({Kind::kAllReduce, count, datatype, op}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return LaunchNccl(__func__, [&] {
    Start({Kind::kReduce, count, datatype, op, root}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return LaunchNccl(__func__, [&] {
    Start({Kind::kBroadcast, count, datatype, ncclSum, root}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return EnterNccl(__func__, [&] {
    Require(residence == ncclScalarHostImmediate, ncclInvalidUsage,
            "a factor in device memory is not simulated");
    const auto id = static_cast<int>(NewId());
    Ready(comm)->factors[id] = ValueAt(datatype, scalar);
    *op = static_cast<ncclRedOp_t>(id);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return EnterNccl(__func__, [&] { Ready(comm)->factors.erase(op); });
}

}  // extern "C"
}  // namespace commpool::sim
