#include "client/src/memory/write_trap.h"

#include <sys/mman.h>

#include <cstdio>
#include <future>
#include <set>

#include "client/src/base/process.h"
#include "common/mutex.h"

namespace commpool::client {
namespace {

struct Traps {
  // It is never destroyed, since a write can come while the process exits.
  static Traps& Get() {
    static auto* const traps = new Traps;
    return *traps;
  }

  Mutex mutex;
  std::set<WriteTrap*> all COMMPOOL_GUARDED_BY(mutex);
  struct sigaction next COMMPOOL_GUARDED_BY(mutex) = {};
};

}  // namespace

WriteTrap::WriteTrap(std::byte* data, Bytes size, int fd, std::function<void()> unpin)
    : data_(data),
      size_(size),
      unpin_(std::move(unpin)),
      private_(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0)) {
  if (private_ == MAP_FAILED) throw ErrnoFailure(errno, "cannot map a slab of ", FormatBytes(size));
  Traps& traps = Traps::Get();
  const MutexLock lock(traps.mutex);
  traps.all.insert(this);
  // Each time, since the application may have set a handler of its own since the last.
  struct sigaction action{};
  action.sa_sigaction = OnFault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  struct sigaction before{};
  ::sigaction(SIGSEGV, &action, &before);
  if (before.sa_sigaction != OnFault) traps.next = before;
}

WriteTrap::~WriteTrap() {
  Traps& traps = Traps::Get();
  const MutexLock lock(traps.mutex);
  traps.all.erase(this);
  if (private_ != nullptr) ::munmap(private_, size_);
}

// The write is the application's own, and holds no lock of the library or of malloc. So this may do
// what a handler usually must not.
void WriteTrap::OnFault(int signal, siginfo_t* fault, void* /*context*/) {
  Traps& traps = Traps::Get();
  const MutexLock lock(traps.mutex);
  for (WriteTrap* trap : traps.all) {
    const bool inside = fault->si_addr >= trap->data_ && fault->si_addr < trap->data_ + trap->size_;
    if (fault->si_code == SEGV_ACCERR && inside && trap->Spring()) return;
  }
  // The next handler may pass the signal back here, so it gets it only once.
  const struct sigaction next = std::exchange(traps.next, {});
  ::sigaction(signal, &next, nullptr);
  if (fault->si_code <= 0) ::raise(signal);  // A real fault comes again by itself.
}

bool WriteTrap::Spring() {
  if (private_ == nullptr) return true;  // Another thread's write came first.
  // The stack for signals is too small for the driver.
  const auto work = std::make_shared<std::packaged_task<void()>>([this] {
    unpin_();
    if (::mremap(private_, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, data_) == MAP_FAILED)
      throw ErrnoFailure(errno, "cannot map it privately");
  });
  std::future<void> done = work->get_future();
  StartQuietThread("commpool-write", [work] { (*work)(); }).detach();
  try {
    // If the writer is the driver itself, it may have a lock that the work needs.
    if (done.wait_for(std::chrono::minutes(1)) != std::future_status::ready)
      throw Failure(Code::kTimeout, "the driver does not unpin it");
    done.get();
    private_ = nullptr;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "commpool: cannot write to a fetched version: %s\n", error.what());
  }
  return private_ == nullptr;
}

}  // namespace commpool::client
