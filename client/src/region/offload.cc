#include "client/src/region/offload.h"

#include <algorithm>

namespace commpool::client {
namespace {

// By how many chunks the leaver runs ahead of the process that is resuming: each has two in flight.
// It is also all that the host holds beyond the larger of the two.
constexpr Bytes kLead = 4;
// How long the leaver waits for that process's next slab, before it has new ones made.
constexpr Seconds kIdleWait{1};
// And at least this long for its room, since by now it has promised its own.
constexpr Seconds kLeastRoomWait{3};

}  // namespace

Offload::Offload(std::span<const Part> parts, const std::string& pool, Bytes amount) : pool_(pool) {
  struct Candidate {
    Bytes to_copy;
    std::size_t choice;
    Bytes offset;
  };
  std::vector<Candidate> candidates;
  for (const Part& part : parts) {
    const Chunks& chunks = part.region->chunks();
    if (chunks.source().pool != pool) continue;
    choices_.push_back({part});
    if (amount == 0 || !part.region->CanLeave(part.keep)) continue;
    for (const auto [offset, to_copy] : chunks.Residents())
      candidates.push_back({part.keep ? to_copy : 0, choices_.size() - 1, offset});
  }
  if (amount != kAll) std::ranges::stable_sort(candidates, {}, &Candidate::to_copy);
  for (const auto [to_copy, index, offset] : candidates) {
    if (leaving_ >= amount) break;
    Choice& choice = choices_[index];
    const Bytes size = choice.part.region->chunks().source().chunk_bytes;
    (to_copy > 0 ? choice.to_park : choice.to_vacate).push_back(offset);
    leaving_ += size;
    parking_ += to_copy > 0 ? size : 0;
    lead_ = std::max(lead_, kLead * size);
  }
}

Departure Offload::DepartureWith(Bytes beside) const { return {pool_, leaving_ + beside, lead_}; }

void Offload::Begin(bool lazy, Seconds waited) {
  for (Choice& choice : choices_) {
    const Region::Access& region = *choice.part.region;
    Chunks& chunks = region.chunks();
    const Bytes count = choice.to_park.size() + choice.to_vacate.size();
    if (count > 0 || !region.state().suspended) region.state().new_switch = Switch{.wait = waited};
    region.state().suspended = true;
    region.state().kept = choice.part.keep;
    if (count > 0) chunks.SetState({count * chunks.source().chunk_bytes, lazy});
  }
}

void Offload::Copy(const Hold& promise, Bytes returning, const Deadline& deadline) {
  // What needs no copy goes first, so that the next process can begin at once.
  for (Choice& choice : choices_) {
    if (choice.part.keep) choice.part.region->chunks().Vacate(std::exchange(choice.to_vacate, {}));
  }
  // Beyond this, a slab that the other process has finished with spares the pinning of a new one.
  Bytes fresh = parking_ - std::min(parking_, returning) + lead_;
  for (const Choice& choice : choices_) {
    if (choice.to_park.empty()) continue;
    const Region::Access& region = *choice.part.region;
    const Chunks::Source& source = region.chunks().source();
    region.kept()->StartWatching();
    const auto next_spot = [&] {
      const Seconds idle_wait = fresh < source.chunk_bytes ? kIdleWait : Seconds::zero();
      const Deadline patience(kIdleWait);
      Grant grant =
          source.session->Park({source.pool, source.chunk_bytes, source.label, &promise, idle_wait},
                               std::max(deadline.left(), kLeastRoomWait));
      fresh = patience.over() ? kAll : fresh - std::min(fresh, source.chunk_bytes);
      return std::make_shared<ParkingSpot>(region.kept(), source.gpu, std::move(grant));
    };
    const Deadline clock({});
    Switch record = region.state().new_switch.value_or(Switch{});
    record.copied = region.chunks().Park(choice.to_park, next_spot);
    record.copy = clock.passed();
    region.state().new_switch = record;
  }
}

void Offload::Drop() noexcept {
  for (Choice& choice : choices_) {
    if (choice.part.keep) continue;
    choice.part.region->chunks().DropCopies();
    choice.part.region->chunks().Vacate(std::exchange(choice.to_vacate, {}));
  }
}

}  // namespace commpool::client
