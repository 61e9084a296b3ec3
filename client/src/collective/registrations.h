// What this process has registered with each communicator.
//
// A registration outlives a group that is abandoned, and NCCL holds the memory meanwhile. It also
// reads freed memory if a communicator is destroyed with a registration that peers have used. So
// registrations belong to their communicator, and keep an abandoned slab until they are gone.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "client/src/base/process.h"
#include "client/src/collective/nccl.h"
#include "common/mutex.h"

namespace commpool::client {

// One communicator's. Thread-safe, and no lock is held during a call to NCCL, which an abort from
// another thread may have to end.
class Registrations : public std::enable_shared_from_this<Registrations> {
 public:
  // One slab's registration. It may have been undone, or skipped by NCCL.
  class Entry {
   public:
    // Mode::kNone unless NCCL has it.
    Mode mode() const { return mode_; }

    // Throws if the communicator has failed, or has ended with this still registered.
    void AwaitReady(Seconds limit) const;
    // It waits on the peers, so call it only once they are known to be there.
    void Deregister(Seconds limit);
    // Keeps `slab` for as long as NCCL has the registration.
    void Keep(std::shared_ptr<void> slab);

   private:
    friend class Registrations;

    std::shared_ptr<Registrations> owner_;
    std::atomic<Mode> mode_{Mode::kNone};
    std::atomic<bool> lost_{false};  // Its communicator ended before it was undone.
    void* handle_ = nullptr;
    std::shared_ptr<void> kept_;
  };

  // Those of an ncclComm_t. Find() returns null if nothing in this process uses it.
  static std::shared_ptr<Registrations> Of(void* communicator);
  static std::shared_ptr<Registrations> Find(void* communicator);

  explicit Registrations(void* communicator) : key_(communicator), communicator_(communicator) {}

  const Communicator& communicator() const { return communicator_; }
  bool empty() const;

  // Appends the new entry to `entries`, also if this throws. Where NCCL has no windows for the
  // communicator, Mode::kSymmetric falls back to Mode::kLocal.
  void Add(Mode mode, void* data, Bytes size, Seconds limit,
           std::vector<std::shared_ptr<Entry>>& entries);

  // See commpool_communicator_deregister and commpool_communicator_ended.
  void DeregisterAll(Seconds limit);
  void NoteEnded();

 private:
  std::list<std::shared_ptr<Entry>> Snapshot() const;
  void Forget(Entry& entry);

  const ForkGuard fork_guard_;
  void* const key_;
  Communicator communicator_;
  mutable Mutex mutex_;
  // Those that NCCL has, or may have.
  std::list<std::shared_ptr<Entry>> entries_ COMMPOOL_GUARDED_BY(mutex_);
};

}  // namespace commpool::client
