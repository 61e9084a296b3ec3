#include "daemon/ledger/swaps.h"

#include <algorithm>
#include <map>

namespace commpool::daemon {
namespace {

// A pool can be promised beyond its limit, so room can be less than none.
using Room = std::int64_t;

Room Signed(Bytes bytes) { return static_cast<Room>(bytes); }

// What the swap moves between one GPU and the host.
struct Flow {
  Room leaving = 0;    // Of the GPU.
  Room parking = 0;    // The host room that this takes.
  Room lead = 0;       // The part of that which must be there from the start.
  Room returning = 0;  // The host room that the arrival gives back.
  Room at_once = 0;    // The part of that which waits for no departure.
};

// All of one tenant, since only its own slabs pass from one side to the other.
class Attempt {
 public:
  Attempt(const Context& context, const std::vector<Queue::Requests>& departures)
      : context_(context),
        tenant_(departures.front().front()->lease.tenant),
        host_(context.PoolOf(departures.front().front()->lease)),
        swap_{departures, {}} {
    for (const Queue::Requests& gang : departures) {
      for (const RoomRequest* request : gang) {
        const Departure departure = request->departure.value_or(Departure{});
        Flow& flow = flows_[departure.gpu];
        flow.leaving += Signed(departure.leaving);
        flow.parking += Signed(request->lease.size);
        flow.lead += Signed(std::min(departure.lead, request->lease.size));
      }
    }
  }

  // Takes the gang if it would then fit, and the departures still lack room. A GPU gets only one
  // arrival: a second would be served only after the first, and give nothing back until then.
  void Offer(const Queue::Requests& gang) {
    std::map<PoolId, Flow> flows = flows_;
    bool helps = false;
    for (const Queue::Need& need : Queue::Needs(gang)) {
      const Pool& pool = context_.pool(need.pool);
      Flow& flow = flows[need.pool];
      const Room room = RoomIn(pool, pool.LimitFor(need.pids), /*with_leaving=*/true);
      const bool fits = need.of_pool == 0 || Signed(need.of_pool) <= room + flow.leaving;
      if (need.WaitsForSole(pool)) return;
      if (!fits || !need.gradual || need.tenant != tenant_ || flow.returning > 0) return;
      for (const RoomRequest* request : gang) {
        if (request->lease.pool == need.pool) flow.returning += Signed(request->parked);
      }
      flow.at_once = std::clamp<Room>(room, 0, flow.returning);
      helps |= flow.leaving > 0;
    }
    const auto returns = [](const RoomRequest* request) { return request->parked > 0; };
    if (!helps || std::ranges::none_of(gang, returns) || IsWhole()) return;
    flows_ = std::move(flows);
    swap_.arrivals.push_back(gang);
  }

  // Each GPU's pair must be able to finish by itself, however far ahead the others run.
  bool IsWhole() const {
    Room room = RoomIn(host_, host_.spec().limit, /*with_leaving=*/false);
    for (const auto& [gpu, flow] : flows_) {
      room += flow.at_once - std::max(flow.lead, flow.parking - (flow.returning - flow.at_once));
    }
    return !swap_.arrivals.empty() && room >= 0;
  }

  const Swap& swap() const { return swap_; }

 private:
  Room RoomIn(const Pool& pool, Bytes limit, bool with_leaving) const {
    Room room = Signed(limit) - Signed(pool.held());
    if (with_leaving) room += Signed(pool.leaving());
    const std::optional<Bytes> quota = context_.policy.QuotaOf(pool.spec().name, tenant_);
    if (!quota) return room;
    const Bytes leaving = with_leaving ? pool.LeavingOf(tenant_) : 0;
    return std::min(room, Signed(*quota + leaving) - Signed(pool.ChargedTo(tenant_)));
  }

  const Context& context_;
  const std::string tenant_;
  const Pool& host_;
  std::map<PoolId, Flow> flows_;  // By GPU.
  Swap swap_;
};

}  // namespace

// The ranks that one arrival needs gone may each have asked by themselves. So each departure is
// tried alone, and then with those of its tenant that came before it.
Swap FindSwap(const Context& context, const std::vector<Queue::Requests>& line,
              const std::function<bool(const RoomRequest&)>& is_heard) {
  const auto all_of = [](const Queue::Requests& gang, const auto& holds) {
    return std::ranges::all_of(gang, [&](const RoomRequest* each) { return holds(*each); });
  };
  std::map<std::string, std::vector<Queue::Requests>> earlier;
  for (const Queue::Requests& gang : line) {
    const std::string& tenant = gang.front()->lease.tenant;
    const auto departs = [&](const RoomRequest& request) {
      return request.departure && request.lease.tenant == tenant && is_heard(request);
    };
    if (!all_of(gang, departs)) continue;
    earlier[tenant].push_back(gang);
    for (const auto& departures : {std::vector<Queue::Requests>(1, gang), earlier[tenant]}) {
      Attempt attempt(context, departures);
      for (const Queue::Requests& other : line) {
        if (all_of(other, is_heard)) attempt.Offer(other);
      }
      if (attempt.IsWhole()) return attempt.swap();
    }
  }
  return {};
}

}  // namespace commpool::daemon
