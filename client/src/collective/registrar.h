// Registers a group's slabs with its communicators, in step with the other ranks.
#pragma once

#include "client/src/collective/agreement.h"
#include "client/src/collective/registrations.h"
#include "client/src/memory/slabs.h"
#include "common/mutex.h"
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

  // True on all ranks or on none, from the agreement to register the slab until it is deregistered.
  bool IsRegistered(SlabId slab) const { return by_slab_.contains(slab); }
  std::vector<SlabId> registered() const;
  // Whether there is a communicator that the slab is not registered with.
  bool Owes(SlabId slab) const;
  // Whether NCCL has taken any of its registrations.
  bool Took(SlabId slab) const;

  // Registers `slab` with those communicators. Collective. If it fails, the slab may be registered
  // with some, and must be retired.
  void Register(Slab& slab);

  // Waits for the slabs' streams on every rank, deregisters them, and waits until every rank has.
  // Collective. If it fails, they are abandoned.
  void Deregister(const std::vector<SlabId>& slabs);

  // Leaves the slabs' registrations to their communicators without telling NCCL, which would wait
  // for peers that may be gone.
  void Abandon(const std::vector<SlabId>& slabs);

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
  mutable Mutex describing_;  // Held to change `communicators_`, and by Describe() to read it.
  std::vector<Added> communicators_;
  std::vector<std::string> names_;
  // Each slab's registrations, with the first so many communicators.
  std::map<SlabId, std::vector<std::shared_ptr<Registrations::Entry>>> by_slab_;
  std::uint64_t registrations_ = 0;
};

}  // namespace commpool::client
