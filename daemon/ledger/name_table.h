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

  // Gives the lease its name, in that state. It gets Naming::kNone if another has the name.
  void Link(Lease& lease, Naming naming);
  // The name, which is taken, now means this lease: the same one at a new address, or its
  // successor.
  void Repoint(Lease& lease);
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
  // Why a request to open, which is waiting, has to.
  std::string Explain(const Waiter& waiter) const {
    return Explain(openers_.at({waiter.name.pool, waiter.name.text, waiter.id}));
  }

 private:
  struct Opener {
    // Why it waits for another version than this one, if it does.
    std::optional<std::string> Objection(const Lease& lease) const;

    LeaseId id;
    Holder holder;
    Name name;
    OpenMode mode;
    std::optional<Version> newer_than;
    std::uint64_t after;
    bool keeps_mapping;
    std::uint64_t start_time;  // Of its process.
  };

  Lease* Find(Name name) const;
  std::string Explain(const Opener& opener) const;
  bool TryOpen(const Opener& opener);
  void RefuseOpen(const Opener& opener, const Failure& why);
  // Of any tenant and namespace.
  std::vector<Opener> Openers(const Name& name) const;
  void StopOpening(LeaseId id);

  Context& context_;
  SessionTable& sessions_;
  WaitList& waiters_;
  std::map<Name, Lease*> names_;
  std::map<std::tuple<PoolId, std::string, LeaseId>, Opener> openers_;  // By name.
};

}  // namespace commpool::daemon
