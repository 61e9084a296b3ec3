#include "client/src/turn/offload.h"

namespace commpool::client {
namespace {

// By how many chunks the leaver runs ahead of the process that is resuming: each has two in flight.
// It is also all that the host holds beyond the larger of the two.
constexpr Bytes kLead = 4;
// How long the leaver waits for that process's next slab, before it has new ones made.
constexpr Seconds kIdleWait{1};
// And then at least this long for room, since by now it has promised its own.
constexpr Seconds kLeastRoomWait{10};

}  // namespace

HostRoom::HostRoom(const Region::Access& region)
    : region_(region),
      order_{region.chunks().source().pool, region.chunks().source().chunk_bytes,
             region.chunks().source().label},
      claim_(region.chunks().source().session, "host",
             {.name = order_.label.name, .job = order_.label.job}, ClaimUse::kPlain) {}

void HostRoom::Secure(Bytes size) {
  const auto missing = [&] { return size - std::min(size, spots_.size() * order_.size); };
  while (missing() > claim_.size()) {
    std::shared_ptr<ParkingSpot> idle = TakeIdle();
    if (!idle) break;
    spots_.push_back(std::move(idle));
  }
  claim_.Grow(missing(), {}, {});
}

std::shared_ptr<ParkingSpot> HostRoom::TakeIdle() {
  Session::ParkOrder order = order_;
  order.only_idle = true;
  try {
    return ParkingSpot::Lease(region_.kept(), region_.chunks().source().gpu, order, {});
  } catch (const Failure& failure) {
    if (failure.code() != Code::kOutOfMemory) throw;
    return nullptr;  // Someone who is waiting needs its room.
  }
}

std::shared_ptr<ParkingSpot> HostRoom::Next(const Deadline& deadline) {
  std::shared_ptr<ParkingSpot> spot;
  if (!spots_.empty()) {
    spot = std::move(spots_.front());
    spots_.pop_front();
    return spot;
  }
  Session::ParkOrder order = order_;
  if (claim_.size() > 0) {
    order.claim = &claim_;
  } else if (expects_idle_) {
    expects_idle_ = PollUntil(kIdleWait, [&] { return (spot = TakeIdle()) != nullptr; });
    if (spot) return spot;
  }
  return ParkingSpot::Lease(region_.kept(), region_.chunks().source().gpu, order,
                            std::max(deadline.left(), kLeastRoomWait));
}

Offload::Offload(std::span<const Region::Access* const> regions, std::optional<bool> keep,
                 const Deadline& deadline)
    : deadline_(deadline) {
  for (const Region::Access* region : regions) {
    const Region::State& state = region->state();
    const Part& part = parts_.emplace_back(
        *region, state.suspended ? state.kept : keep.value_or(region->config().keep));
    if (state.suspended && (part.stays() || region->chunks().Count().resident == 0))
      parts_.pop_back();
  }
}

// It asks again and again, and does not wait in the host pool's line: what ends the wait is usually
// that the next process has come, after which far less is needed.
void Offload::Prepare(const std::map<std::string, Bytes>& beside,
                      const std::function<void()>& pause) {
  const auto synchronize = [this] {
    for (const Part& part : parts_) part.region.chunks().Synchronize();
  };
  synchronize();
  for (bool waited = false;; waited = true, pause()) {
    std::map<std::string, Bytes> leaving = beside;
    for (const Part& part : parts_) {
      const Chunks& chunks = part.region.chunks();
      if (!part.stays()) leaving[chunks.source().pool] += chunks.Count().resident;
    }
    try {
      for (const auto& [pool, size] : leaving) Secure(pool, size);
      if (waited) synchronize();
      return;
    } catch (const Failure& failure) {
      if (failure.code() != Code::kOutOfMemory || (deadline_.over() && !waited)) throw;
      // The daemon saw no wait, so its advice is to begin one.
      if (deadline_.over()) throw Failure(Code::kTimeout, "timed out: ", failure.cause());
    }
  }
}

void Offload::Secure(const std::string& pool, Bytes leaving) {
  std::vector<Part*> parking;
  Bytes needed = 0;
  for (Part& part : parts_) {
    if (part.region.chunks().source().pool != pool || part.to_park() == 0) continue;
    parking.push_back(&part);
    needed += part.to_park();
  }
  if (parking.empty()) return;
  const Chunks::Source& first = parking.front()->region.chunks().source();
  const Bytes returning = first.session->GetDemand(pool, leaving).returning;
  needed = needed - std::min(needed, returning) + kLead * first.chunk_bytes;
  for (Part* part : parking) {
    const Chunks::Source& source = part->region.chunks().source();
    const Bytes portion = std::min(part->to_park(), RoundUp(needed, source.chunk_bytes));
    try {
      part->host.Secure(portion);
    } catch (const Failure& failure) {
      throw failure.Within("cannot suspend region ", source.label.name, ", which has ",
                           FormatBytes(part->to_park()), " to keep on the host: ");
    }
    needed -= std::min(needed, portion);
  }
}

void Offload::Run() {
  for (const Part& part : parts_) {
    part.region.state().suspended = true;
    part.region.state().kept = part.keep;
    if (!part.stays()) part.region.chunks().SetLeaving(true);
  }
  try {
    Move();
  } catch (...) {
    for (const Part& part : parts_) part.region.chunks().SetLeaving(false);
    parts_.clear();
    throw;
  }
}

// What needs no copy goes first, so that the next process can begin at once.
void Offload::Move() {
  const Seconds wait = deadline_.passed();
  for (const Part& part : parts_) {
    const Seconds start = deadline_.passed();
    if (!part.stays()) part.region.chunks().Vacate(part.keep);
    if (part.to_park() == 0)
      part.region.state().new_switch = {false, wait, deadline_.passed() - start};
  }
  for (Part& part : parts_) {
    if (part.to_park() == 0) continue;
    const Seconds start = deadline_.passed();
    const Bytes copied = part.region.chunks().Park([&] { return part.host.Next(deadline_); });
    part.region.state().new_switch = {false, wait, deadline_.passed() - start, copied};
  }
}

}  // namespace commpool::client
