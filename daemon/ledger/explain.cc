#include "daemon/ledger/explain.h"

#include <algorithm>
#include <utility>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

constexpr std::size_t kMostNamed = 4;

// ". Version 6 of "policy" (2.0 GiB) is held by pid 4121. Version 7 (2.0 GiB) is the latest".
std::string DescribeVersions(const Context& context, const Lease& request) {
  if (!request.version) return "";
  std::vector<const Lease*> versions =
      context.PoolOf(request).totals().VersionsOf(request.full_name());
  versions.resize(std::min(versions.size(), kMostNamed));
  std::string text;
  for (const Lease* lease : versions) {
    text += Cat(". Version ", lease->version.value().number, " of ", Quoted(lease->name), " (",
                FormatBytes(lease->size), ") is ");
    if (lease->published()) {
      text += "the latest, and stays until the next one is published";
      continue;
    }
    text += lease->draft() ? "being written by pid " : "still kept by pid ";
    for (std::size_t i = 0; i < std::min(lease->holds.size(), kMostNamed); ++i) {
      text += Cat(i == 0 ? "" : ", ", lease->holds[i].pid);
    }
  }
  return text;
}

// The latest version goes only once the next is published.
std::optional<Failure> NoRoomForTwo(const Context& context, const Lease& request) {
  if (!request.version) return std::nullopt;
  const Pool& pool = context.PoolOf(request);
  const Bytes limit = pool.spec().limit;
  const Bytes quota = context.policy.QuotaOf(pool.spec().name, request.tenant).value_or(limit);
  for (const Lease* lease : pool.totals().VersionsOf(request.full_name())) {
    if (!lease->published() || lease->size + request.size <= std::min(limit, quota)) continue;
    const char* bound = quota < limit ? "quota" : "limit";
    return Failure(Code::kOutOfMemory, "two versions do not fit the ", bound, " of ",
                   FormatBytes(std::min(limit, quota)), "; ", pool.DescribeHeld(),
                   DescribeVersions(context, request), ".")
        .WithAdvice(Cat("Raise the ", bound, ", unpublish it first, or use send and receive."));
  }
  return std::nullopt;
}

}  // namespace

Failure CannotLease(const Context& context, const RoomRequest& request, const Failure& why) {
  const bool claims = request.lease.is_room() && request.for_slab == 0;
  return why.Within(claims ? "cannot claim " : "cannot lease ", FormatBytes(request.wanted()),
                    request.into != LeaseId{} ? " more on " : " on ",
                    context.PoolOf(request.lease).spec().name, ": ");
}

Failure BrokenPromise() {
  return Failure(Code::kUnavailable,
                 "the process that was to give up the promised room could not leave.")
      .WithAdvice("Ask again.");
}

std::optional<Failure> Shut(const Context& context, const Queue::Requests& requests) {
  for (const RoomRequest* request : requests) {
    if (auto shut = context.Shut(request->lease.pool, request->from_holder)) return shut;
  }
  return std::nullopt;
}

std::optional<Failure> Unsatisfiable(const Context& context, const Queue::Requests& requests) {
  if (std::optional<Failure> shut = Shut(context, requests)) return shut;
  for (Queue::Need& need : Queue::Needs(requests)) {
    if (requests.size() == 1) need.of_pool = need.of_tenant = requests.front()->wanted();
    const PoolId id = need.pool;
    const std::string& tenant = need.tenant;
    const PoolSpec& spec = context.pool(id).spec();
    const std::optional<Bytes> quota = context.policy.QuotaOf(spec.name, tenant);
    if (need.of_pool <= spec.limit && need.of_tenant <= quota.value_or(need.of_tenant)) continue;
    const std::string that = requests.size() == 1
                                 ? "that is"
                                 : Cat("the group's ranks need ", FormatBytes(need.of_pool), " of ",
                                       spec.name, " together, which is");
    if (need.of_pool > spec.limit) {
      return Failure(Code::kOutOfMemory, that, " more than the pool's limit; ",
                     context.pool(id).DescribeHeld(), ".")
          .WithAdvice("Ask for less, or raise the limit.");
    }
    return Failure(Code::kOutOfMemory, that, " more than the quota of tenant ", Printable(tenant),
                   ", ", FormatBytes(*quota), ".")
        .WithAdvice("Ask for less, or raise the quota.");
  }
  return NoRoomForTwo(context, requests.front()->lease);
}

const char* Remedy(const Context& context, const Lease& request) {
  const Pool& pool = context.PoolOf(request);
  return pool.LimitFor(request) < pool.spec().limit ? "have other processes free GPU memory."
                                                    : "raise the limit.";
}

std::string Explain(const Context& context, const Queue& queue, const Lease& request) {
  const Pool& in = context.pool(request.pool);
  switch (queue.ObstacleOf(request)) {
    case Obstacle::kQuota: {
      const Bytes quota = context.policy.QuotaOf(in.spec().name, request.tenant).value();
      const std::string holders = in.totals().Describe(request.tenant);
      return Cat("tenant ", Printable(request.tenant), " holds ",
                 FormatBytes(in.ChargedTo(request.tenant)), " of its quota of ", FormatBytes(quota),
                 holders.empty() ? "" : ", most by ", holders, DescribeVersions(context, request));
    }
    case Obstacle::kOrder:
      return Cat(in.DescribeHeld(), ", and an earlier request is waiting for the rest");
    case Obstacle::kPeers:
      if (const std::uint32_t missing = queue.Missing(request.id)) {
        return Cat(missing, " more of its group's ranks on this node must ask first");
      }
      for (const RoomRequest* member : queue.GangOf(request.id)) {
        const Lease& peer = member->lease;
        if (queue.ObstacleOf(peer) == Obstacle::kPeers) continue;
        return Cat("rank ", peer.group.rank, " of its group has no room on ",
                   context.pool(peer.pool).spec().name, ", where ", Explain(context, queue, peer));
      }
      break;
    case Obstacle::kRoom:
      if (request.sole && in.has_sole())
        return Cat(in.DescribeHeld(), ", and another job of several ranks has its turn there");
      break;
    case Obstacle::kName:
    case Obstacle::kNone:
      break;
  }
  const std::vector<int> pids = Queue::Needs(queue.GangOf(request.id)).front().pids;
  const std::string outside = in.LimitFor(pids) < in.spec().limit ? in.card().Describe(pids) : "";
  return in.DescribeHeld() + outside + DescribeVersions(context, request) +
         DescribeSilentLenders(in);
}

}  // namespace commpool::daemon
