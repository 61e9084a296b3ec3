// Simulated collectives. When its stream reaches one, a rank sends its input to every rank; once
// it has all the inputs it checks that the ranks agree, and computes its own output.
#include <algorithm>
#include <cstring>

#include "tests/sim/communicator.h"
#include "tests/sim/streams.h"

namespace commpool::sim {
namespace {

using Kind = Signature::Kind;

// Calls `visit` with a value of the type.
template <typename Visit>
void WithType(int type, Visit visit) {
  switch (type) {
    case ncclInt8:
      return visit(std::int8_t{0});
    case ncclUint8:
      return visit(std::uint8_t{0});
    case ncclInt32:
      return visit(std::int32_t{0});
    case ncclUint32:
      return visit(std::uint32_t{0});
    case ncclInt64:
      return visit(std::int64_t{0});
    case ncclUint64:
      return visit(std::uint64_t{0});
    case ncclFloat32:
      return visit(0.0F);
    case ncclFloat64:
      return visit(0.0);
    default:
      throw Refusal{ncclInvalidArgument};
  }
}

template <typename T>
void Reduce(int reduction, const std::vector<Mesh::Input>& inputs, std::size_t skip,
            std::span<std::byte> output) {
  for (std::size_t at = 0; at < output.size(); at += sizeof(T)) {
    T total{};
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      T value;
      std::memcpy(&value, &inputs[rank].bytes[skip + at], sizeof value);
      if (rank == 0) {
        total = value;
      } else if (reduction == ncclMax || reduction == ncclMin) {
        total = reduction == ncclMax ? std::max(total, value) : std::min(total, value);
      } else {
        total = static_cast<T>(reduction == ncclProd ? total * value : total + value);
      }
    }
    if (reduction == ncclAvg) total = static_cast<T>(total / static_cast<T>(inputs.size()));
    std::memcpy(&output[at], &total, sizeof total);
  }
}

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

struct Collective {
  std::shared_ptr<Communicator> communicator;
  Message message;
  std::span<std::byte> input;
  std::span<std::byte> output;
  bool sent = false;

  bool operator()() {
    if (!communicator->mesh) return true;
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
    communicator->unfinished.pop_front();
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
    const bool registered =
        message.input.registered != Registered::kNo && message.output.registered != Registered::kNo;
    ++Counter(registered ? "registered_collectives" : "unregistered_collectives");
    const Signature& signature = message.signature;
    if (signature.kind == Kind::kAllGather) {
      auto to = output.begin();
      for (const Mesh::Input& theirs : inputs) to = std::ranges::copy(theirs.bytes, to).out;
      return;
    }
    const std::size_t skip =
        signature.kind == Kind::kReduceScatter ? communicator->rank * output.size() : 0;
    WithType(signature.type,
             [&]<typename T>(T) { Reduce<T>(signature.reduction, inputs, skip, output); });
  }
};

// Also notes that the communicator's next collective uses the registration.
Placement Place(Communicator& communicator, Range range) {
  for (auto& [key, registration] : communicator.registrations) {
    if (!registration.range.Contains(range)) continue;
    registration.last_collective = communicator.collectives + 1;
    if (registration.kind == Registered::kLocal) return {Registered::kLocal};
    return {Registered::kWindow, registration.window, range.address - registration.range.address};
  }
  return {};
}

void Launch(const Signature& signature, const void* from, void* to, ncclComm_t handle,
            CUstream stream_handle) {
  const std::shared_ptr<Communicator> communicator = Ready(handle);
  Stream& stream = InDriver([&]() -> Stream& { return StreamOf(stream_handle); });
  Require(stream.gpu == communicator->gpu, ncclInvalidArgument,
          "the stream is not on the communicator's device");
  Require(signature.reduction >= 0 && signature.reduction < ncclNumOps, ncclInvalidArgument,
          "no such reduction");
  if (signature.count == 0) return;
  std::size_t shard = 0;
  WithType(signature.type, [&](auto value) { shard = signature.count * sizeof value; });
  const std::size_t whole = shard * communicator->size;
  const Range input{reinterpret_cast<CUdeviceptr>(from),
                    signature.kind == Kind::kReduceScatter ? whole : shard};
  const Range output{reinterpret_cast<CUdeviceptr>(to),
                     signature.kind == Kind::kAllGather ? whole : shard};

  // In place, the shard lies at a different offset on each rank. Only the whole is compared.
  const bool in_place = input.Overlaps(output);
  const auto [small, large] =
      input.size <= output.size ? std::pair(input, output) : std::pair(output, input);
  const std::size_t own = signature.kind == Kind::kAllReduce ? 0 : communicator->rank * shard;
  Require(!in_place || small.address == large.address + own, ncclInvalidArgument,
          "the buffers overlap, but not as an in-place collective's do");

  Collective collective{communicator, {.kind = Message::Kind::kInput, .signature = signature}};
  InDriver([&] {
    collective.input = Access(stream.gpu, input, CU_MEM_ACCESS_FLAGS_PROT_READ);
    collective.output = Access(stream.gpu, output, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  });
  if (stream.capture) {
    InDriver([&] { Submit(stream, {}); });
    return;
  }
  collective.message.input = Place(*communicator, in_place ? large : input);
  collective.message.output = Place(*communicator, in_place ? large : output);
  Work work{.run = std::move(collective), .touches = {input, output}};
  // NCCL orders a communicator's collectives, also across streams.
  if (!communicator->unfinished.empty()) work.after.push_back(communicator->unfinished.back());
  communicator->unfinished.push_back(InDriver([&] { return Submit(stream, std::move(work)); }));
  ++communicator->collectives;
}

}  // namespace

extern "C" {

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return EnterNccl(__func__, [&] {
    Launch({Kind::kAllGather, sendcount, datatype}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return EnterNccl(__func__, [&] {
    Launch({Kind::kReduceScatter, recvcount, datatype, op}, sendbuff, recvbuff, comm, stream);
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return EnterNccl(__func__, [&] {
    Launch({Kind::kAllReduce, count, datatype, op}, sendbuff, recvbuff, comm, stream);
  });
}

}  // extern "C"
}  // namespace commpool::sim
