#include "daemon/control/status_server.h"

#include <sys/socket.h>

#include "daemon/control/calls.h"

namespace commpool::daemon {
namespace {

// Of those that are slow to read. The oldest gives way to a new one.
constexpr std::size_t kMostReaders = 16;

// Whoever knew a group's id could pass for one of its ranks in the queue.
void HideIds(v1::Status& status) {
  std::map<std::uint64_t, std::uint64_t> numbers = {{0, 0}};
  const auto hidden = [&](std::uint64_t id) {
    return numbers.emplace(id, numbers.size()).first->second;
  };
  for (v1::Lease& lease : *status.mutable_leases()->mutable_leases())
    lease.set_group_id(hidden(lease.group_id()));
  for (v1::Group& group : *status.mutable_groups()->mutable_groups())
    group.set_group_id(hidden(group.group_id()));
  for (v1::Region& region : *status.mutable_regions()->mutable_regions())
    region.set_region_id(hidden(region.region_id()));
  // It is made of the last group's real id, as is that of the regions.
  status.mutable_groups()->clear_next_page_token();
  status.mutable_regions()->clear_next_page_token();
}

v1::Status PublicStatus(Engine& engine) {
  v1::Status status;
  ListCards(engine, {}, *status.mutable_cards());  // First, since it may change the rest.
  GetDaemon(engine, {}, *status.mutable_daemon());
  ListPools(engine, {}, *status.mutable_pools());
  ListLeases(engine, {}, *status.mutable_leases());
  ListWaiters(engine, {}, *status.mutable_waiters());
  ListGroups(engine, {}, *status.mutable_groups());
  ListRegions(engine, {}, *status.mutable_regions());
  HideIds(status);
  return status;
}

}  // namespace

void StatusServer::Accept(Fd socket) {
  ::shutdown(socket.get(), SHUT_RD);
  // Those who ask too often get the last one again.
  budget_.Spend([this] {
    status_ = std::make_shared<const std::string>(PublicStatus(engine_).SerializeAsString());
  });
  if (readers_.size() == kMostReaders) readers_.erase(readers_.begin());
  Reader& reader = readers_[++last_reader_];
  reader.socket = std::move(socket);
  reader.status = status_;
  Send(last_reader_);
}

void StatusServer::Send(std::uint64_t id) {
  Reader& reader = readers_.at(id);
  const std::string_view rest = std::string_view(*reader.status).substr(reader.sent);
  const ssize_t sent = ::send(reader.socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (sent == std::ssize(rest) || (sent < 0 && errno != EAGAIN)) {
    readers_.erase(id);
    return;
  }
  reader.sent += std::max<ssize_t>(sent, 0);
  if (reader.watch) return;
  reader.watch.emplace(loop_, reader.socket.get(), [this, id] { Send(id); });
  reader.watch->WaitFor(Watch::For::kWriting);
}

}  // namespace commpool::daemon
