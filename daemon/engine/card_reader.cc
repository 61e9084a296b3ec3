#include "daemon/engine/card_reader.h"

#include <system_error>

#include "daemon/base/log.h"

namespace commpool::daemon {
namespace {

constexpr std::chrono::milliseconds kCardPeriod(200);
constexpr std::chrono::milliseconds kLongestReading(500);
// A driver that is only busy keeps its last reading for this long.
constexpr std::chrono::seconds kLongestSilence(5);

}  // namespace

void CardReader::Read(PoolId pool, Duration max_age) {
  const PoolSpec& spec = ledger_.pool(pool).spec();
  State& card = cards_[Number(pool)];
  if (!spec.is_gpu || Clock::now() - card.read_at < max_age) return;
  std::optional<CardReading> reading;
  if (!budget_.Spend([&] { reading = Ask(pool); })) return;
  card.read_at = Clock::now();
  if (reading) {
    card.silent_since.reset();
  } else {
    card.silent_since = card.silent_since.value_or(card.read_at);
    if (card.read_at - *card.silent_since < kLongestSilence) return;
    reading = {.trouble = "NVML does not answer in time"};
  }
  if (!reading->trouble.empty() && ledger_.pool(pool).card().trouble().empty())
    Log(Level::kWarning, "going by leases alone on ", spec.name, ": ", reading->trouble);
  ledger_.NoteCard(pool, *reading);
}

// On another thread, since a driver can hang. Nullopt if the answer does not come in time.
std::optional<CardReading> CardReader::Ask(PoolId pool) {
  std::future<CardReading>& answer = cards_[Number(pool)].late;
  if (answer.valid() && answer.wait_for(Duration()) != std::future_status::ready)
    return std::nullopt;
  try {
    answer = std::async(std::launch::async, &Device::Read, devices_[Number(pool)].get());
    if (answer.wait_for(kLongestReading) != std::future_status::ready) return std::nullopt;
    return answer.get();
  } catch (const Failure& failure) {
    return CardReading{.trouble = failure.what()};
  } catch (const std::system_error&) {  // There is no thread to be had.
    return std::nullopt;
  }
}

void CardReader::Prepare(const SessionRequest& request) {
  if (request.claim) return;
  if (request.kind == Kind::kClaim || request.kind == Kind::kPromise) return Read(request.pool);
  PrepareToGrow(request.session, request.pool, request.size);
}

void CardReader::Prepare(const ResizeRequest& request) {
  const Lease& claim = ledger_.FindHeld(request.session, request.lease);
  if (request.claim || request.size <= claim.size) return;
  PrepareToGrow(request.session, claim.pool, request.size - claim.size);
}

// Slabs and chunks come in runs, so after the first an older reading will do, unless it says no.
void CardReader::PrepareToGrow(SessionId session, PoolId pool_id, Bytes more) {
  const Pool& pool = ledger_.pool(pool_id);
  if (!pool.spec().is_gpu) return;
  const Ledger::Session& asker = ledger_.sessions().at(session);
  const Bytes limit = pool.LimitFor({&asker.process.pid, 1});
  const bool stopped = limit < pool.spec().limit && !pool.HasRoom(more, limit);
  Read(pool_id, stopped || asker.leases.empty() ? Duration() : kCardPeriod);
}

// The end of a claim frees nothing by itself: its holder may have kept the memory.
void CardReader::NoteChange() {
  for (const Pool& pool : ledger_.pools()) {
    if (!pool.spec().is_gpu) continue;
    const Bytes claimed = pool.usage().claimed;
    if (claimed < std::exchange(cards_[Number(pool.id())].claimed, claimed) &&
        ledger_.WaitingForRoom(pool.id()) > 0) {
      Read(pool.id());
    }
  }
}

void CardReader::Poll() {
  for (const Pool& pool : ledger_.pools()) {
    if (pool.spec().is_gpu && ledger_.WaitingForRoom(pool.id()) > 0) Read(pool.id(), kCardPeriod);
  }
}

}  // namespace commpool::daemon
