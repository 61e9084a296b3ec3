#include "daemon/control/cards.h"

#include <algorithm>
#include <map>
#include <set>

#include "daemon/base/process_info.h"
#include "daemon/base/text.h"
#include "daemon/control/messages.h"

namespace commpool::daemon {
namespace {

// Joins what the driver, the leases and the queue know of each process.
class ProcessRows {
 public:
  void Add(const Card::Occupant& occupant) {
    const CardProcess& process = occupant.process;
    Row& row = rows_[process.pid];
    row.info = ProcessInfo{process.command, process.uid, process.age};
    row.out.set_used_bytes(process.used);
    row.out.set_outside_bytes(occupant.outside);
    Note(row, v1::CARD_PROCESS_STATE_UNLEASED, process.age, "");
  }

  void Add(const Lease& lease, Time now) {
    if (lease.is_promise() || lease.size == 0) return;
    std::set<int> pids;
    for (const Hold& hold : lease.holds) pids.insert(hold.pid);
    for (const int pid : pids) {
      Row& row = rows_[pid];
      row.out.set_leased_bytes(row.out.leased_bytes() + lease.size);
      // The job of what it has only opened is the writer's.
      const bool own = lease.holder && lease.holder->pid == pid;
      Note(row, lease.lazy ? v1::CARD_PROCESS_STATE_LAZY : v1::CARD_PROCESS_STATE_HOLDING,
           now - lease.since, own ? lease.group.job : "");
    }
  }

  void Add(const Waiter& waiter, Time now) {
    if (!waiter.kind) return;
    Row& row = rows_[waiter.holder.pid];
    row.out.set_wanted_bytes(row.out.wanted_bytes() + waiter.size);
    Note(row, v1::CARD_PROCESS_STATE_WAITING, now - waiter.since, waiter.group.job);
  }

  void MoveTo(v1::Card& card) {
    for (auto& [pid, row] : rows_) {
      if (!row.info && pid != 0) row.info = DescribeProcess(pid);
      row.out.set_pid(pid);
      row.out.set_uid(row.info ? std::int64_t{row.info->uid} : -1);
      if (row.info) row.out.set_command(row.info->command);
      *row.out.mutable_duration() =
          ToProto(std::chrono::floor<std::chrono::milliseconds>(row.duration));
      *card.add_processes() = std::move(row.out);
    }
    std::stable_sort(card.mutable_processes()->begin(), card.mutable_processes()->end(),
                     [](const v1::CardProcess& a, const v1::CardProcess& b) {
                       return a.leased_bytes() + a.outside_bytes() >
                              b.leased_bytes() + b.outside_bytes();
                     });
  }

 private:
  struct Row {
    v1::CardProcess out;
    Duration duration{};
    std::optional<ProcessInfo> info;
  };

  // Of two states the higher is shown, and of two durations the longer.
  static void Note(Row& row, v1::CardProcessState state, Duration duration,
                   const std::string& job) {
    if (row.out.job().empty()) row.out.set_job(job);
    if (std::pair(state, duration) <= std::pair(row.out.state(), row.duration)) return;
    row.out.set_state(state);
    row.duration = duration;
  }

  std::map<int, Row> rows_;
};

}  // namespace

v1::Card CardToProto(const Ledger& ledger, PoolId pool) {
  const Card& card = ledger.pool(pool).card();
  v1::Card out;
  out.set_pool(ledger.pool(pool).spec().name);
  out.set_total_bytes(card.capacity());
  out.set_used_bytes(card.used());
  out.set_outside_bytes(card.outside());
  out.set_unexplained_bytes(card.unexplained());
  out.set_trouble(Printable(card.trouble()));
  ProcessRows rows;
  for (const Card::Occupant& occupant : card.occupants()) rows.Add(occupant);
  for (const auto& [id, lease] : ledger.leases()) {
    if (lease.pool == pool) rows.Add(lease, ledger.now());
  }
  for (const auto& [id, waiter] : ledger.waiters()) {
    if (waiter.name.pool == pool) rows.Add(waiter, ledger.now());
  }
  rows.MoveTo(out);
  return out;
}

}  // namespace commpool::daemon
