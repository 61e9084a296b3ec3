#include "tests/fuzz/session_script.h"

#include <algorithm>

namespace commpool::daemon {

unsigned Script::Below(unsigned bound) {
  if (ended()) return 0;
  const unsigned byte = rest_.front();
  rest_ = rest_.subspan(1);
  return byte % bound;
}

std::string Script::Text() {
  const std::size_t wanted = Below(48);
  const auto taken = rest_.first(std::min(wanted, rest_.size()));
  rest_ = rest_.subspan(taken.size());
  return {taken.begin(), taken.end()};
}

std::string Script::Name() {
  const unsigned dice = Below(32);
  if (dice < 30) return dice < 20 ? "a" : "b";
  return dice == 30 ? Text() : std::string(255 + Below(3), 'n');
}

std::uint64_t Script::Size() {
  const unsigned dice = Below(32);
  if (dice < 30) return (1 + dice % 6) * kPage;
  return OneOf<std::uint64_t>({0, 1, 9 * kPage, 1ULL << 48, (1ULL << 48) + 1, UINT64_MAX});
}

std::string Script::Pool() {
  const unsigned dice = Below(32);
  if (dice == 31) return Text();
  return dice < 22 ? "host" : "GPU-0";
}

std::uint64_t Script::Timeout() { return OneOf<std::uint64_t>({60'000, 0, 60'000, 1, UINT64_MAX}); }

void Script::Group(v1::GroupLabel& group) {
  const unsigned dice = Below(24);
  group.set_id((dice + 1) % 3);
  group.set_rank(dice / 3 % 2);
  group.set_size(dice < 21 ? 3 : OneOf({0U, 1U, UINT32_MAX}));
  if (dice % 4 == 1) group.set_name(Name());
  if (dice % 8 == 2) group.set_job(Name());
}

v1::SessionRequest Script::Request(std::uint64_t id, const std::vector<std::uint64_t>& held,
                                   std::uint64_t token) {
  // Ids are small, so the others' are easy to hit.
  const auto lease = [&]() -> std::uint64_t {
    const unsigned dice = Below(256);
    return dice < 224 && !held.empty() ? held[held.size() - 1 - dice % held.size()] : dice % 32;
  };
  const auto returns = [&](auto& slabs, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
      v1::SlabReturn& slab = *slabs.Add();
      slab.set_lease_id(lease());
      slab.set_unclean(OneIn(3));
    }
  };
  const auto source = [&](v1::RoomSource& from) {
    from.set_lease_id(lease());
    from.set_session_token(OneIn(8) ? 1 : token);
  };
  using Call = v1::SessionRequest;
  Call request;
  request.set_id(id);
  switch (Below(Call::kJoinDraft) + 1) {
    case Call::kHello:
      request.mutable_hello()->set_protocol_version(OneOf({1, 2, 0}));
      request.mutable_hello()->set_session_token(token);
      if (OneIn(4)) request.mutable_hello()->set_namespace_(Name());
      break;
    case Call::kHeartbeat:
      request.mutable_heartbeat()->add_groups()->set_group_id(Below(3));
      request.mutable_heartbeat()->set_keeps_slabs(OneIn(2));
      if (OneIn(2)) {
        v1::RegionUse& region = *request.mutable_heartbeat()->add_regions();
        Group(*region.mutable_label());
        region.set_pool(Pool());
        region.set_switch_is_new(OneIn(2));
        if (OneIn(2)) region.mutable_last_switch()->set_wait_us(Size());
      }
      break;
    case Call::kOpenPool:
      request.mutable_open_pool()->set_pool(Pool());
      break;
    case Call::kLeaseSlab: {
      v1::LeaseSlab& slab = *request.mutable_lease_slab();
      slab.set_pool(Pool());
      slab.set_size_bytes(Size());
      Group(*slab.mutable_group());
      slab.set_origin(static_cast<v1::SlabOrigin>(OneOf({0, 1, 1, 1, 1, 2, 2, 3})));
      slab.set_timeout_ms(Timeout());
      returns(*slab.mutable_trade(), OneOf({0, 0, 0, 1, 2}));
      if (OneIn(4)) slab.set_claim_id(lease());
      break;
    }
    case Call::kDepositSlab:
      request.mutable_deposit_slab()->set_lease_id(lease());
      break;
    case Call::kRegisterSlab:
      request.mutable_register_slab()->set_lease_id(lease());
      request.mutable_register_slab()->set_registration(
          static_cast<v1::Registration>(OneOf({2, 3, 2, 3, 0, 1, 4})));
      for (int i = OneOf({0, 1, 0, 1, 2, 256, 257}); i > 0; --i) {
        request.mutable_register_slab()->add_communicators(i == 1 ? Name() : "dp");
      }
      break;
    case Call::kReleaseSlabs:
      returns(*request.mutable_release_slabs()->mutable_slabs(), OneOf({1, 1, 2, 3, 0}));
      break;
    case Call::kGoodbye:
      request.mutable_goodbye();
      break;
    case Call::kClaimRoom: {
      v1::ClaimRoom& claim = *request.mutable_claim_room();
      claim.set_pool(Pool());
      claim.set_size_bytes(Size());
      Group(*claim.mutable_group());
      claim.set_timeout_ms(Timeout());
      claim.set_party_size(OneOf({2U, 0U, 2U, 3U, 1U, UINT32_MAX}));
      claim.set_party_ticket(OneIn(4));
      claim.set_use(static_cast<v1::ClaimUse>(OneOf({0, 1, 2, 1, 2, 3})));
      claim.set_priority(OneOf({0, 0, 1, INT32_MIN, INT32_MAX}));
      if (OneIn(3)) source(*claim.mutable_source());
      if (OneIn(3)) claim.set_parked_bytes(Size());
      break;
    }
    case Call::kCreateBuffer: {
      v1::CreateBuffer& create = *request.mutable_create_buffer();
      create.set_pool(Pool());
      create.set_name(Name());
      create.set_size_bytes(Size());
      create.set_timeout_ms(Timeout());
      create.set_ttl_ms(Timeout());
      create.set_handoff(OneIn(3));
      if (OneIn(2)) create.mutable_version()->set_number(Below(3));
      break;
    }
    case Call::kPublishBuffer:
      request.mutable_publish_buffer()->set_lease_id(lease());
      request.mutable_publish_buffer()->set_writable(OneIn(2));
      break;
    case Call::kOpenBuffer: {
      v1::OpenBuffer& open = *request.mutable_open_buffer();
      open.set_pool(Pool());
      open.set_name(Name());
      open.set_mode(static_cast<v1::OpenMode>(OneOf({1, 0, 1, 2, 3, 3, 4, 4, 5})));
      open.set_timeout_ms(Timeout());
      if (OneIn(4)) open.mutable_newer_than()->set_number(Below(3));
      break;
    }
    case Call::kUnlinkBuffer:
      request.mutable_unlink_buffer()->set_pool(Pool());
      request.mutable_unlink_buffer()->set_name(Name());
      if (OneIn(3)) request.mutable_unlink_buffer()->set_lease_id(lease());
      break;
    case Call::kFetchDoor:
      request.mutable_fetch_door()->set_lease_id(lease());
      break;
    case Call::kListHolds:
      request.mutable_list_holds()->set_after_lease_id(Below(4));
      break;
    case Call::kCancel:
      request.mutable_cancel()->set_request_id(id - Below(4));
      break;
    case Call::kResizeClaim: {
      v1::ResizeClaim& resize = *request.mutable_resize_claim();
      resize.set_lease_id(lease());
      resize.set_size_bytes(Size());
      resize.set_timeout_ms(Timeout());
      resize.set_leaving(OneIn(3));
      if (OneIn(3)) source(*resize.mutable_source());
      break;
    }
    case Call::kParkChunk: {
      v1::ParkChunk& park = *request.mutable_park_chunk();
      park.set_gpu(OneIn(8) ? Pool() : "GPU-0");
      park.set_size_bytes(Size());
      Group(*park.mutable_label());
      park.set_timeout_ms(Timeout());
      park.set_only_idle(OneIn(3));
      if (OneIn(4)) park.set_claim_id(lease());
      break;
    }
    case Call::kUnmapSlabs:
      request.mutable_unmap_slabs()->add_slab_ids(Below(16));
      break;
    case Call::kGetDemand:
      request.mutable_get_demand()->set_pool(Pool());
      request.mutable_get_demand()->set_leaving_bytes(Size());
      break;
    case Call::kJoinDraft:
      request.mutable_join_draft()->set_pool(Pool());
      request.mutable_join_draft()->set_name(Name());
      request.mutable_join_draft()->set_lease_id(Below(16));
      break;
    default:
      break;
  }
  return request;
}

}  // namespace commpool::daemon
