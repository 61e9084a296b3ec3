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

// In quotes, with its namespace if it has one.
std::string Quoted(const Name& name);

// A name has one lease, or one request for a lease. It keeps a pointer to each. The drafts of a
// name's next versions, and its older versions, are not here.
class NameTable {
 public:
  // How many times one session may have one buffer open.
  static constexpr std::uint32_t kMaxOpens = 65'536;

  NameTable(Context& context, SessionTable& sessions, WaitList& waiters)
      : context_(context), sessions_(sessions), waiters_(waiters) {}

  // Null if the tenant sees no such name, and also while it is only a request's.
  Lease* FindGranted(const Name& name) const;
  // Throws kAlreadyExists unless a lease of this kind could have the name: it is free, or one
  // version follows another. `job` is that of the process that wants it.
  void CheckIsFree(const Name& name, Kind kind, const std::string& job) const;
  // Says so if the version that has the draft's name is of another job that is still running.
  std::optional<std::string> DescribeRival(const Lease& draft) const;

  // Gives the lease its name, if it has one and that is free.
  void Link(Lease& lease);
  // Takes it away. Those who were waiting for this very lease are told `why` it will never come.
  // Nobody waits for a particular version.
  void Drop(Lease& lease, std::string_view why);
  // The same for a request that is refused. Those who wait for its name go on waiting.
  void Forget(const Lease& request);

  // As Ledger::Request.
  LeaseId Open(OpenRequest open);
  // Refuses a request to open, which is waiting.
  void Withdraw(LeaseId id, const Failure& why);
  // Answers those who wait for the name, if it can now be opened.
  void WakeOpeners(const Name& name);
  // Those who wait for the name that a request for room would make.
  std::vector<Holder> ReadersOf(const Lease& request) const;
  // Why a request to open has to wait.
  std::string Explain(const Lease& request) const;

 private:
  Lease* Find(Name name) const;
  bool TryOpen(const Lease& request, OpenMode mode);
  void RefuseOpen(const Lease& request, Code code, std::string_view why);
  // Of any tenant and namespace.
  std::map<LeaseId, OpenMode> Openers(const Name& name) const;
  void StopOpening(LeaseId id);

  Context& context_;
  SessionTable& sessions_;
  WaitList& waiters_;
  std::map<Name, Lease*> names_;
  std::map<std::tuple<PoolId, std::string, LeaseId>, OpenMode> openers_;  // Waiters, by name.
};

}  // namespace commpool::daemon
