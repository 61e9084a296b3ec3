#include "client/turns/memory.h"

#include <algorithm>
#include <set>

#include "client/turns/ballast.h"
#include "client/turns/gate.h"

namespace commpool::turns {
namespace {

constexpr Seconds kBallastWait{1};
// Two takes could each hold what the other lacks. One that ends lends its memory again.
constexpr Seconds kLongestStall{10};

// For the calls without which the job cannot begin. A daemon that restarts is soon back.
void Must(const auto& call) {
  commpool_status status = COMMPOOL_OK;
  PollFor(Seconds(60), [&] { return (status = call()) != COMMPOOL_UNAVAILABLE; });
  if (status != COMMPOOL_OK) Refuse(Lib().commpool_last_error());
}

commpool_region_stats StatsOf(commpool_region* region) {
  commpool_region_stats stats{.struct_size = sizeof stats};
  Lib().commpool_region_get_stats(region, &stats);
  return stats;
}

int ExchangeOver(void* context, std::uint64_t /*round*/, const void* mine, std::size_t size,
                 void* all, std::uint8_t* came, double /*timeout*/) {
  Ranks& ranks = *static_cast<Ranks*>(context);
  std::fill_n(came, ranks.size(), 1);
  return ranks.Exchange(mine, size, all) ? 0 : 1;
}

}  // namespace

Memory::Regions Memory::regions() {
  const MutexLock lock(mutex_);
  return regions_;
}

commpool_session* Memory::Session() {
  std::call_once(connected_,
                 [this] { Must([&] { return Lib().commpool_connect(nullptr, &session_); }); });
  return session_;
}

commpool_region* Memory::RegionOn(int device) {
  const MutexLock opening(opening_);
  if (const Regions open = regions(); open.contains(device)) return open.at(device);
  const std::string name = Cat("cuda:", device);
  const commpool_region_options options{.struct_size = sizeof options,
                                        .name = "torch",
                                        .device = name.c_str(),
                                        .trimmed_by_caller = 1};
  commpool_region* region = nullptr;
  Must([&] { return Lib().commpool_region_open(Session(), &options, &region); });
  const MutexLock lock(mutex_);
  return regions_[device] = region;
}

commpool_status Memory::Allocate(int device, Bytes size, Seconds timeout, void** pointer) {
  ReleaseFreed();
  commpool_buffer* buffer = nullptr;
  commpool_region* region = RegionOn(device);
  Ballast ballast(Session());
  const OwnCalls own([&] {
    ballast.GrowIfRefused(kBallastWait);
    return false;
  });
  commpool_status status = COMMPOOL_OK;
  do {
    status = Lib().commpool_region_allocate(region, size, nullptr, timeout.count(), &buffer);
  } while (status == COMMPOOL_OUT_OF_MEMORY && ballast.GrowIfRefused({}));
  if (status != COMMPOOL_OK) return status;
  *pointer = Lib().commpool_buffer_data(buffer);
  const MutexLock lock(mutex_);
  segments_[*pointer] = {buffer, device, size};
  return status;
}

bool Memory::Free(void* pointer) {
  {
    const MutexLock lock(mutex_);
    const auto found = segments_.extract(pointer);
    if (!found) return false;
    freed_.push_back(found.mapped());
  }
  // To free memory is no reason to wait for a turn.
  if (const Gate::Pass pass(Gate::Pass::IfClosed::kGiveUp); pass) ReleaseFreed();
  return true;
}

// A region waits for the GPU at its first allocation after a release, and that would break a
// capture. So nothing is released during one, and an allocation that must fail gets the wait over.
void Memory::ReleaseFreed() {
  if (Gate::Get().captures > 0 || Gate::Get().abandoned()) return;
  std::vector<Segment> freed;
  {
    const MutexLock lock(mutex_);
    freed.swap(freed_);
  }
  std::set<int> devices;
  for (const Segment& segment : freed) {
    Lib().commpool_buffer_release(segment.buffer, nullptr);
    devices.insert(segment.device);
  }
  commpool_buffer* none = nullptr;
  for (const int device : devices)
    Lib().commpool_region_allocate(RegionOn(device), kMaxSize, nullptr, 0, &none);
}

bool Memory::Contains(const void* pointer) {
  const MutexLock lock(mutex_);
  auto found = segments_.upper_bound(pointer);
  if (found == segments_.begin()) return false;
  --found;
  return pointer < static_cast<const std::byte*>(found->first) + found->second.size;
}

Bytes Memory::SizeOn(int device) {
  const Regions open = regions();
  return open.contains(device) ? StatsOf(open.at(device)).size_bytes : 0;
}

Memory::Room Memory::RoomFor(int device, Bytes size) {
  const commpool_region_stats stats = StatsOf(RegionOn(device));
  return {device, stats.size_bytes + RoundUp(size, stats.chunk_bytes)};
}

bool Memory::Join(Ranks& ranks, int device) {
  RegionOn(device);
  const std::string name = Cat("cuda:", device);
  const commpool_group_options options{.struct_size = sizeof options,
                                       .name = "turns",
                                       .device = name.c_str(),
                                       .rank = ranks.rank(),
                                       .size = ranks.size(),
                                       .registration = COMMPOOL_REGISTRATION_NONE,
                                       .exchange = ExchangeOver,
                                       .exchange_context = &ranks};
  if (Lib().commpool_group_open(Session(), &options, &group_) == COMMPOOL_OK) return true;
  if (ranks.AnyHasEnded() || Gate::Get().abandoned()) return false;
  Refuse(Lib().commpool_last_error());
}

std::vector<int> Memory::Devices() {
  std::vector<int> devices;
  for (const auto& [device, region] : regions()) devices.push_back(device);
  return devices;
}

// A turn's parts are fixed, and it costs nothing to open. So there is a new one for each change.
Memory::Turn Memory::OpenTurn(Room room) {
  std::vector<commpool_region*> parts;
  for (const auto& [device, region] : regions()) parts.push_back(region);
  regions_in_turn_ = parts.size();
  const bool together = group_ != nullptr;
  const std::string name = Cat("cuda:", together ? Devices().front() : room.device);
  const commpool_turn_options options{.struct_size = sizeof options,
                                      .regions = parts.data(),
                                      .region_count = parts.size(),
                                      .groups = &group_,
                                      .group_count = together ? 1U : 0U,
                                      .extra = together ? 1U : 0U,
                                      .device = name.c_str(),
                                      .priority = Number("COMMPOOL_TURNS_PRIORITY", 0),
                                      .lazy = 1,
                                      .size = room.size,
                                      .sole = together ? 1 : 0};
  commpool_turn* turn = nullptr;
  Must([&] { return Lib().commpool_turn_open(Session(), &options, &turn); });
  return Turn(turn);
}

bool Memory::MayBeWanted() {
  return std::ranges::any_of(regions(),
                             [](const auto& entry) { return StatsOf(entry.second).wanted != 0; });
}

bool Memory::IsWanted() {
  if (regions().size() != regions_in_turn_) turn_ = OpenTurn({});
  std::int32_t wanted = 0;
  if (turn_) Lib().commpool_turn_wanted(turn_.get(), &wanted);
  return wanted != 0;
}

commpool_status Memory::Release(std::span<const commpool_span> dead) {
  if (regions().size() != regions_in_turn_) turn_ = OpenTurn({});
  ReleaseFreed();
  for (const auto& [device, region] : regions()) {
    const commpool_region_stats stats = StatsOf(region);
    std::vector<commpool_span> own;
    std::ranges::copy_if(dead, std::back_inserter(own), [&](const commpool_span& span) {
      return span.address - reinterpret_cast<std::uintptr_t>(stats.base) < stats.address_bytes;
    });
    Lib().commpool_region_skip(region, own.data(), own.size());  // Or else more is copied.
  }
  return Lib().commpool_turn_release_alone(turn_.get(), 10);
}

commpool_status Memory::Take(Room room, Seconds timeout) {
  turn_ = OpenTurn(room);
  Ballast ballast(Session());
  const OwnCalls own(
      [&] { return !ballast.GrowIfRefused(kBallastWait) && ballast.stuck_for() > kLongestStall; });
  const commpool_status status = Lib().commpool_turn_take(turn_.get(), timeout.count());
  copied_ = 0;
  copy_time_ = {};
  if (status != COMMPOOL_OK) return status;
  for (const auto& [device, region] : regions()) {
    const commpool_region_stats stats = StatsOf(region);
    copied_ += stats.copied_bytes;
    copy_time_ += Seconds(stats.copy_seconds);
  }
  return status;
}

}  // namespace commpool::turns
