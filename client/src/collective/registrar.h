// Registers a group's slabs with its communicators, in step with the other ranks.
#pragma once

#include "client/src/collective/agreement.h"
#include "client/src/memory/slabs.h"
#include "common/nccl_settings.h"
#include "commpool/commpool.h"

namespace commpool::client {

// Not thread-safe, but for Describe().
class Registrar {
 public:
  // `gpu` is null on the host, where `mode` is Mode::kNone.
  Registrar(Mode mode, const CudaDevice* gpu, int ranks, Seconds limit, Slabs& slabs,
            Agreement& agreement)
      : mode_(mode),
        gpu_(gpu),
        ranks_(ranks),
        limit_(limit),
        slabs_(slabs),
        agreement_(agreement) {}

  // `handle` is an ncclComm_t. Adding one twice does nothing.
  void Add(void* handle, std::string name);

  // All but `struct_size`. Throws kNotFound if the communicator has not been added.
  commpool_registration_info Describe(void* communicator) const;

  // Whether there is a communicator that `slab` is not registered with.
  bool Owes(const Slab& slab) const { return slab.registrations.size() < communicators_.size(); }

  // Registers `slab` with those communicators. Collective. If it fails, the slab may be registered
  // with some, and must be retired.
  void Register(Slab& slab);

  // Waits for the slabs' streams on every rank, deregisters them, and waits until every rank has.
  // Collective. If it fails, they are abandoned.
  void Deregister(const std::vector<Slab*>& slabs);

  // Leaves the slab's registrations to their communicators without telling NCCL, which would wait
  // for peers that may be gone.
  static void Abandon(Slab& slab);

  // Forgets every communicator, and abandons the registrations with them.
  void Clear();

  Mode mode() const { return mode_; }
  bool enabled() const { return mode_ != Mode::kNone; }
  std::size_t communicators() const { return communicators_.size(); }
  std::uint64_t registrations() const { return registrations_; }

 private:
  struct Added {
    std::shared_ptr<Registrations> registrations;
    bool several_nodes;
    std::optional<Mode> took;  // For the latest slab.
  };

  void RegisterNext(Slab& slab);

  const Mode mode_;
  const CudaDevice* const gpu_;
  const int ranks_;
  const Seconds limit_;
  Slabs& slabs_;
  Agreement& agreement_;
  mutable std::mutex describing_;  // Held to change `communicators_`, and by Describe() to read it.
  std::vector<Added> communicators_;
  std::vector<std::string> names_;
  std::uint64_t registrations_ = 0;
};

}  // namespace commpool::client
