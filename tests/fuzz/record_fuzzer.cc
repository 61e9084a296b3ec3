// Any bytes as DIR/record: they are decoded and restored, and what that brings back is used, saved
// again and closed. Most mutations change one field of one entry and repair its checksum.
#include <zlib.h>

#include <cstring>
#include <random>

#include "daemon/record/changes.h"
#include "daemon/record/record_format.h"
#include "record.pb.h"
#include "tests/daemon/ledger/ledger_invariants.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace commpool::daemon {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Random = std::minstd_rand;

std::uint32_t Crc(std::string_view bytes) {
  return ::crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::vector<record::Entry> Split(std::string_view bytes) {
  std::vector<record::Entry> entries;
  bytes.remove_prefix(bytes.find('\n') + 1);
  for (std::uint32_t size = 0; bytes.size() >= 8;) {
    std::memcpy(&size, bytes.data(), sizeof size);
    const std::string body(bytes.substr(8, size));
    if (!entries.emplace_back().ParseFromString(body)) entries.pop_back();
    bytes.remove_prefix(8 + body.size());
  }
  return entries;
}

std::string Join(const std::vector<record::Entry>& entries) {
  std::string bytes = Cat("commpool record ", kRecordVersion, "\n");
  for (const record::Entry& entry : entries) {
    const std::string body = entry.SerializeAsString();
    const std::uint32_t frame[] = {static_cast<std::uint32_t>(body.size()), Crc(body)};
    bytes.append(reinterpret_cast<const char*>(frame), sizeof frame).append(body);
  }
  return bytes;
}

std::string AnyText(std::string text, Random& random) {
  constexpr std::array kTexts = {"", "host", "GPU-0", "uid:1", "uid:2", "*", "weights"};
  if (random() % 4 != 0) return kTexts[random() % kTexts.size()];
  const std::size_t size = text.size();
  text.resize(size + 8);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(text.data()), size, text.size()));
  return text;
}

std::uint64_t AnyNumber(Random& random) {
  if (random() % 3 != 0) return random() % 7;
  const std::uint64_t power = 1ULL << (random() % 64);
  return power - random() % 2;
}

void MutateField(Message& message, Random& random) {
  const auto& fields = *message.GetDescriptor();
  const auto& access = *message.GetReflection();
  const FieldDescriptor* field = fields.field(static_cast<int>(random() % fields.field_count()));
  if (field->containing_oneof() != nullptr && random() % 16 != 0) {
    const auto* set = access.GetOneofFieldDescriptor(message, field->containing_oneof());
    if (set != nullptr) field = set;
  }
  const std::uint64_t number = AnyNumber(random);
  if (field->is_repeated()) {
    const int count = access.FieldSize(message, field);
    if (count > 0 && random() % 5 == 0) return access.RemoveLast(&message, field);
    if (field->message_type() == nullptr) {
      return access.AddString(&message, field, AnyText("", random));
    }
    const int index = static_cast<int>(random() % (count + 1));
    if (index == count) {
      Message* added = access.AddMessage(&message, field);
      if (count > 0) added->CopyFrom(access.GetRepeatedMessage(message, field, count - 1));
    }
    return MutateField(*access.MutableRepeatedMessage(&message, field, index), random);
  }
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return MutateField(*access.MutableMessage(&message, field), random);
    case FieldDescriptor::CPPTYPE_STRING:
      return access.SetString(&message, field, AnyText(access.GetString(message, field), random));
    case FieldDescriptor::CPPTYPE_BOOL:
      return access.SetBool(&message, field, !access.GetBool(message, field));
    case FieldDescriptor::CPPTYPE_INT32:
      return access.SetInt32(&message, field, static_cast<std::int32_t>(number));
    case FieldDescriptor::CPPTYPE_INT64:
      return access.SetInt64(&message, field, static_cast<std::int64_t>(number));
    case FieldDescriptor::CPPTYPE_UINT32:
      return access.SetUInt32(&message, field, static_cast<std::uint32_t>(number));
    default:
      return access.SetUInt64(&message, field, number);
  }
}

std::string Mutate(std::string_view bytes, Random& random) {
  std::vector<record::Entry> entries = Split(bytes);
  if (entries.empty()) entries.emplace_back().mutable_head()->set_daemon_id(1);
  for (std::uint64_t changes = 1 + random() % 3; changes > 0; --changes) {
    const std::size_t index = random() % entries.size();
    const std::uint64_t dice = random() % 8;
    if (dice == 0 && index > 0) {
      entries.erase(entries.begin() + static_cast<std::ptrdiff_t>(index));
    } else if (dice == 1) {
      entries.push_back(record::Entry(entries[index]));
      if (entries.back().has_lease()) entries.back().mutable_lease()->set_id(1 + random() % 40);
    } else {
      MutateField(entries[index], random);
    }
  }
  return Join(entries);
}

const LedgerOptions& Options() {
  static const LedgerOptions options{
      .pools = {{"host", 1 << 30, 4096}, {"GPU-0", 1 << 30, 2 << 20, /*is_gpu=*/true}},
      .lease_ttl = std::chrono::seconds(10),
      .warm_for = std::chrono::seconds(10)};
  return options;
}

// Makes a call, which may be refused, and finishes the slab work that follows.
void Try(Ledger& ledger, const auto& call) {
  try {
    call();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): only a crash is wrong.
  }
  for (Effects effects; !(effects = ledger.TakeEffects()).empty();) {
    for (const Effect& effect : effects) {
      if (const auto* create = std::get_if<CreateSlab>(&effect)) {
        ledger.SlabCreated(create->pool, create->slab);
      } else if (const auto* free = std::get_if<FreeSlab>(&effect)) {
        ledger.SlabFreed(free->pool, free->slab);
      }
    }
  }
}

void UseOnce(Ledger& ledger, const Lease& lease, SessionId session, Random& random) {
  const LeaseId id = lease.id;
  const std::vector<SlabReturn> slab = {{id, random() % 2 == 0}};
  const auto mode = static_cast<OpenMode>(1 + random() % 4);
  switch (random() % 10) {
    case 0:
      return static_cast<void>(ledger.Deposit(session, id));
    case 1:
      return ledger.Publish(session, id, /*writable=*/false);
    case 2:
      return ledger.Register(session, id, Registration::kLocal, {});
    case 3:
      return ledger.Release(session, slab);
    case 4:
      return ledger.Unlink(session, lease.pool, lease.name, std::nullopt);
    case 5:
      return random() % 2 == 0 ? ledger.Renew(id, std::nullopt) : ledger.Release(id);
    case 6:
      return static_cast<void>(ledger.Revoke(id));
    case 7: {
      SessionRequest request{session, lease.pool, 1 + random() % (4 << 20), lease.group};
      if (random() % 2 == 0) request.trade = slab;
      if (lease.kind == Kind::kClaim) request.claim = id;
      return static_cast<void>(ledger.Request(request));
    }
    default:
      ledger.Request(OpenRequest{session, lease.pool, lease.name, mode, std::chrono::seconds(1)});
  }
}

// What a daemon has accepted, it must be able to hand to the next.
void CheckSavesWhole(const Ledger& ledger) {
  if (ledger.last_lease() > 1ULL << 62) return;  // Ids run out here, after a million years.
  const RecordContents again = DecodeRecord(EncodeLedger(1, "", ledger, [](SlabId) { return 0; }));
  Require(again.ignored_bytes == 0 && again.accounts.rules == ledger.policy().live &&
              again.accounts.leases.size() == ledger.leases().size() &&
              Ledger(Options()).Restore(again.accounts).empty(),
          "a ledger has written a record that the next cannot read");
}

void Use(Accounts accounts, Random& random) {
  for (auto& [id, saved] : accounts.leases) {
    saved.lease.has_slab = saved.lease.named() && random() % 2 == 0;
  }
  Ledger ledger(Options());
  Try(ledger, [&] { ledger.Restore(accounts); });
  CheckInvariants(ledger);

  const auto any = [&](const auto& map) { return std::next(map.begin(), random() % map.size()); };
  for (int i = 0; i < 24 && !ledger.leases().empty(); ++i) {
    const Lease lease = any(ledger.leases())->second;  // A copy, since the call may end it.
    const SessionId session = lease.holds.empty() || random() % 4 == 0
                                  ? ledger.OpenSession({1, lease.tenant, 0, random()})
                                  : lease.holds[random() % lease.holds.size()].session;
    Try(ledger, [&] { UseOnce(ledger, lease, session, random); });
  }
  CheckInvariants(ledger);
  CheckSavesWhole(ledger);

  if (random() % 2 == 0) Try(ledger, [&] { ledger.Advance(Time(std::chrono::minutes(2))); });
  while (!ledger.sessions().empty()) {
    Try(ledger, [&] { ledger.CloseSession(any(ledger.sessions())->first, Cause::kHolderDied); });
  }
  for (const int years : {2, 3}) Try(ledger, [&] { ledger.Advance(Time(years * kMaxDuration)); });
  CheckEmpty(ledger);
}

}  // namespace
}  // namespace commpool::daemon

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  commpool::daemon::Random random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  const std::string bytes = commpool::daemon::Mutate({reinterpret_cast<char*>(data), size}, random);
  return bytes.copy(reinterpret_cast<char*>(data), most);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace commpool;  // NOLINT(google-build-using-namespace)
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  daemon::RecordContents contents;
  try {
    contents = daemon::DecodeRecord(bytes);
  } catch (const Failure& failure) {
    daemon::Require(failure.code() == Code::kUnsupported, failure.what());
  }
  daemon::Random random(daemon::Crc(bytes));
  daemon::Use(std::move(contents.accounts), random);
  return 0;
}
