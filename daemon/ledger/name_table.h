// The names of leases, and those who wait to open them.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "daemon/ledger/session_table.h"
#include "daemon/ledger/wait_list.h"

namespace commpool::daemon {

// A name has one lease, or one request for a lease. It keeps a pointer to each.
class NameTable {
 public:
  // How many times one session may have one buffer open.
  static constexpr std::uint32_t kMaxOpens = 65'536;

  NameTable(Context& context, SessionTable& sessions, WaitList& waiters)
      : context_(context), sessions_(sessions), waiters_(waiters) {}

  // Null if the tenant sees no such name, and also while it is only a request's.
  Lease* FindGranted(PoolId pool, const std::string& tenant, const std::string& name) const;
  // Throws kAlreadyExists if it is not.
  void CheckIsFree(PoolId pool, const std::string& tenant, const std::string& name) const;

  // Gives the lease its name, if it has one and that is free.
  void Link(Lease& lease);
  // Takes it away. Those who were waiting for this very lease are told `why` it will never come.
  void Drop(Lease& lease, std::string_view why);
  // The same for a request that is refused. Those who wait for its name go on waiting.
  void Forget(const Lease& request);

  // As Ledger::Request.
  LeaseId Open(OpenRequest open);
  // Refuses a request to open, which is waiting.
  void Withdraw(LeaseId id, const Failure& why);
  // Answers those who wait for the name, if it can now be opened.
  void WakeOpeners(PoolId pool, const std::string& name);
  // Those who wait for the name that a request for room would make.
  std::vector<Holder> ReadersOf(const Lease& request) const;
  // Why a request to open has to wait.
  std::string Explain(const Lease& request) const;

 private:
  using Key = std::tuple<PoolId, std::string, std::string>;  // Pool, tenant, name.

  Lease* Find(PoolId pool, const std::string& tenant, const std::string& name) const;
  bool TryOpen(const Lease& request, OpenMode mode);
  void RefuseOpen(const Lease& request, Code code, std::string_view why);
  std::map<LeaseId, OpenMode> Openers(PoolId pool, const std::string& name) const;
  void StopOpening(LeaseId id);

  Context& context_;
  SessionTable& sessions_;
  WaitList& waiters_;
  std::map<Key, Lease*> names_;
  std::map<std::tuple<PoolId, std::string, LeaseId>, OpenMode> openers_;  // Waiters, by name.
};

}  // namespace commpool::daemon
