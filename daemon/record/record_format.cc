#include "daemon/record/record_format.h"

#include <zlib.h>

#include <bit>
#include <charconv>
#include <cstring>

#include "daemon/base/text.h"
#include "record.pb.h"

namespace commpool::daemon {
namespace {

constexpr std::string_view kMagic = "commpool record ";
// Leaves ids room to rise.
constexpr std::uint64_t kMaxLeaseId = std::uint64_t{1} << 62;
// The end of the year 9999, and of a google.protobuf.Timestamp.
constexpr std::uint64_t kLatestUnixMs = 253'402'300'799'999;

struct Frame {
  std::uint32_t size;
  std::uint32_t crc;
};
static_assert(std::endian::native == std::endian::little);

std::uint32_t Crc(std::string_view bytes) {
  return ::crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

void Append(const record::Entry& entry, std::string& out) {
  const std::string body = entry.SerializeAsString();
  const Frame frame{static_cast<std::uint32_t>(body.size()), Crc(body)};
  out.append(reinterpret_cast<const char*>(&frame), sizeof frame).append(body);
}

Failure Damaged() { return Failure(Code::kInvalidArgument, "the entry is damaged"); }

template <typename Number>
Number Within(Number number, auto least, auto most) {
  if (number < static_cast<Number>(least) || number > static_cast<Number>(most)) throw Damaged();
  return number;
}

template <typename Enum>
Enum EnumOf(std::uint32_t number, Enum least, Enum most) {
  return static_cast<Enum>(Within(number, least, most));
}

// These go into protobuf strings and into errors.
std::string Label(const std::string& text) {
  CheckLabel("a label", text);
  return text;
}

// Says in the fields of this format what format 1 said in its own.
void Upgrade(record::Lease& lease) {
  if (lease.newer_kind() != 0) lease.set_kind(lease.newer_kind());
  if (lease.abandoned()) lease.set_state(Number(LeaseState::kDraining));
  if (lease.draft()) lease.set_naming(Number(Naming::kDraft));
  if (lease.linked()) lease.set_naming(Number(Naming::kLinked));
  if (lease.published()) lease.set_naming(Number(Naming::kPublished));
}

SavedLease LeaseFrom(record::Lease in) {
  Upgrade(in);
  SavedLease saved{.pool = Label(in.pool()), .inode = in.inode(), .priority = in.priority()};
  Lease& lease = saved.lease;
  lease.id = LeaseId{Within(in.id(), 1, kMaxLeaseId)};
  lease.place = in.place() == 0 ? lease.id : LeaseId{Within(in.place(), 1, kMaxLeaseId)};
  lease.skipped = in.skipped();
  lease.sole = in.sole();
  lease.size = in.size();
  lease.length = in.length();
  lease.kind = EnumOf(in.kind(), Kind::kGroup, Kind::kVersion);
  if (lease.kind == Kind::kVersion) {
    lease.version = Version{in.version(), Within(in.created_unix_ms(), 0, kLatestUnixMs),
                            in.run_only(), in.writer_seen()};
  }
  lease.state = EnumOf(in.state(), LeaseState::kActive, LeaseState::kDraining);
  lease.tenant = Label(in.tenant());
  if (lease.kind != Kind::kManual) lease.holder = Holder{{}, Within(in.pid(), 0, INT32_MAX)};
  lease.group = {in.group_id(), Label(in.group()), Label(in.job()), in.rank(), in.group_size()};
  lease.origin = EnumOf(in.origin(), Origin::kNone, Origin::kClient);
  lease.registration = EnumOf(in.registration(), Registration::kNone, Registration::kSymmetric);
  for (const std::string& name : in.communicators()) lease.communicators.push_back(Label(name));
  lease.ttl = Duration(Within(in.ttl_ns(), 0, kMaxDuration.count()));
  lease.name = Label(in.name());
  lease.space = Label(in.space());
  lease.naming = EnumOf(in.naming(), Naming::kNone, Naming::kPublished);
  lease.writable = in.writable();
  for (const record::Hold& hold : in.holds()) {
    const Process process{Within(hold.pid(), 0, INT32_MAX),
                          Label(hold.tenant()),
                          hold.start_time(),
                          hold.token(),
                          {hold.exec_lock_inode(), hold.exec_lock_offset()}};
    saved.holds.push_back({process, hold.count(), hold.first()});
  }
  return saved;
}

void ToProto(const SavedLease& saved, record::Lease& to) {
  const Lease& lease = saved.lease;
  to.set_id(Number(lease.id));
  if (lease.place != lease.id) to.set_place(Number(lease.place));
  to.set_skipped(lease.skipped);
  to.set_sole(lease.sole);
  to.set_pool(saved.pool);
  to.set_size(lease.size);
  to.set_length(lease.length);
  to.set_kind(Number(lease.kind));
  if (lease.version) {
    to.set_version(lease.version->number);
    to.set_created_unix_ms(lease.version->created_unix_ms);
    to.set_run_only(lease.version->run_only);
    to.set_writer_seen(lease.version->writer_seen);
  }
  to.set_priority(saved.priority);
  to.set_state(Number(lease.state));
  to.set_tenant(lease.tenant);
  to.set_pid(lease.holder ? lease.holder->pid : 0);
  to.set_group_id(lease.group.id);
  to.set_group(lease.group.name);
  to.set_job(lease.group.job);
  to.set_rank(lease.group.rank);
  to.set_group_size(lease.group.size);
  to.set_origin(Number(lease.origin));
  to.set_registration(Number(lease.registration));
  for (const std::string& name : lease.communicators) to.add_communicators(name);
  to.set_ttl_ns(lease.ttl.count());
  to.set_name(lease.name);
  to.set_space(lease.space);
  to.set_naming(Number(lease.naming));
  to.set_writable(lease.writable);
  to.set_inode(saved.inode);
  for (const auto& [process, count, first] : saved.holds) {
    record::Hold& hold = *to.add_holds();
    hold.set_pid(process.pid);
    hold.set_start_time(process.start_time);
    hold.set_token(process.token);
    hold.set_tenant(process.tenant);
    hold.set_exec_lock_inode(process.exec_lock.inode);
    hold.set_exec_lock_offset(process.exec_lock.offset);
    hold.set_count(count);
    hold.set_first(first);
  }
}

Rules RulesFrom(const record::Rules& in) {
  Rules rules;
  // Format 1 may have "uid:00" beside "uid:0". Only the second took effect, and neither is damage.
  for (const auto& quota : in.quotas()) {
    const Rules::QuotaKey key = Rules::KeyOf(Label(quota.pool()), quota.tenant());
    const Bytes limit = Within(quota.limit(), 0, kMaxSize);
    if (key.second == quota.tenant() || !rules.quotas.contains(key)) rules.quotas[key] = limit;
  }
  for (const auto& share : in.shares()) {
    if (ParseTenant(share.tenant()) == ParseTenant(share.other_tenant())) continue;
    rules.shares.insert(Rules::ShareOf(share.tenant(), share.other_tenant()));
  }
  for (const auto& state : in.states()) {
    rules.states[Label(state.pool())] =
        EnumOf(state.state(), PoolState::kCordoned, PoolState::kClosed);
  }
  return rules;
}

// Takes the first entry off `bytes` and applies it, or throws and does neither.
void ReadEntry(std::string_view& bytes, RecordContents& contents) {
  Frame frame{};
  if (bytes.size() < sizeof frame) throw Damaged();
  std::memcpy(&frame, bytes.data(), sizeof frame);
  const std::string_view body = bytes.substr(sizeof frame, frame.size);
  record::Entry entry;
  // A run of zeros would pass the checksum as an empty entry.
  if (body.empty() || body.size() != frame.size || Crc(body) != frame.crc ||
      !entry.ParseFromArray(body.data(), static_cast<int>(body.size())) ||
      entry.has_head() != (contents.daemon_id == 0)) {
    throw Damaged();
  }
  Accounts& accounts = contents.accounts;
  if (entry.has_head()) {
    accounts.last_lease = Within(entry.head().last_lease_id(), 0, kMaxLeaseId);
    contents.daemon_id = entry.head().daemon_id();
    contents.boot_id = entry.head().boot_id();
  } else if (entry.has_lease() || entry.has_waiter()) {
    const SavedLease saved = LeaseFrom(entry.has_lease() ? entry.lease() : entry.waiter());
    accounts.last_lease = std::max(accounts.last_lease, Number(saved.lease.id));
    accounts.leases.erase(saved.lease.id);
    accounts.line.erase(saved.lease.id);
    (entry.has_lease() ? accounts.leases : accounts.line)[saved.lease.id] = saved;
  } else if (entry.has_ended()) {
    accounts.leases.erase(LeaseId{entry.ended()});
    accounts.line.erase(LeaseId{entry.ended()});
  } else if (entry.has_rules()) {
    accounts.rules = RulesFrom(entry.rules());
  }
  bytes.remove_prefix(sizeof frame + frame.size);
}

}  // namespace

RecordContents DecodeRecord(std::string_view bytes) {
  RecordContents contents{.ignored_bytes = bytes.size()};
  const std::size_t line = bytes.find('\n');
  if (!bytes.starts_with(kMagic) || line == std::string_view::npos) return contents;
  int version = 0;  // A later format may have more on this line, and must still be refused.
  std::from_chars(bytes.data() + kMagic.size(), bytes.data() + line, version);
  if (version > kRecordVersion) {
    throw Failure(Code::kUnsupported, "it has format version ", version,
                  ", and commpoold " COMMPOOL_VERSION " reads up to version ", kRecordVersion);
  }
  if (version < 1) return contents;
  bytes.remove_prefix(line + 1);
  try {
    while (!bytes.empty()) ReadEntry(bytes, contents);
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): what is left says how much is lost.
  }
  contents.ignored_bytes = bytes.size();
  return contents;
}

void EncodeHead(std::uint64_t daemon_id, std::string_view boot_id, std::uint64_t last_lease,
                std::string& out) {
  out += Cat(kMagic, kRecordVersion, "\n");
  record::Entry entry;
  entry.mutable_head()->set_daemon_id(daemon_id);
  entry.mutable_head()->set_boot_id(std::string(boot_id));
  entry.mutable_head()->set_last_lease_id(last_lease);
  Append(entry, out);
}

void EncodeLease(const SavedLease& saved, std::string& out) {
  record::Entry entry;
  ToProto(saved, *entry.mutable_lease());
  Append(entry, out);
}

void EncodeWaiter(const SavedLease& saved, std::string& out) {
  record::Entry entry;
  ToProto(saved, *entry.mutable_waiter());
  Append(entry, out);
}

void EncodeEnd(LeaseId lease, std::string& out) {
  record::Entry entry;
  entry.set_ended(Number(lease));
  Append(entry, out);
}

void EncodeRules(const Rules& rules, std::string& out) {
  record::Entry entry;
  record::Rules& to = *entry.mutable_rules();
  for (const auto& [key, limit] : rules.quotas) {
    record::Rules::Quota& quota = *to.add_quotas();
    quota.set_pool(key.first);
    quota.set_tenant(key.second);
    quota.set_limit(limit);
  }
  for (const auto& [one, other] : rules.shares) {
    record::Rules::Share& share = *to.add_shares();
    share.set_tenant(one);
    share.set_other_tenant(other);
  }
  for (const auto& [pool, state] : rules.states) {
    record::Rules::State& entry_state = *to.add_states();
    entry_state.set_pool(pool);
    entry_state.set_state(Number(state));
  }
  Append(entry, out);
}

}  // namespace commpool::daemon
