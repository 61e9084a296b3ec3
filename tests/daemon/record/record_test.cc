// The record's bytes, and its file. The samples are what daemons have left: they never change, and
// every later daemon must read them. record_v1.bin has the kinds that the first release had. The
// other two were written by real daemons, one of each format, that were sent the same requests.
#include "daemon/record/record.h"

#include <fstream>

#include "daemon/base/files.h"
#include "tests/daemon/ledger/ledger_fixture.h"
#include "tests/support/temp_dir.h"

namespace commpool::daemon {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

constexpr std::size_t kFirstLine = std::string_view("commpool record 1\n").size();

std::string Sample(const char* name = "record_v1.bin") {
  return ReadFile(Cat(COMMPOOL_SAMPLE_RECORDS, name)).value();
}

// Where each entry of the sample starts, and then its end. No entry is as long as 256 bytes.
std::vector<std::size_t> Boundaries(const std::string& bytes) {
  std::vector<std::size_t> at = {kFirstLine};
  while (at.back() < bytes.size()) {
    at.push_back(at.back() + 8 + static_cast<unsigned char>(bytes[at.back()]));
  }
  return at;
}

std::string Describe(const SavedLease& saved) {
  const Lease& lease = saved.lease;
  std::string text = Cat(
      Number(lease.id), " ", saved.pool, " ", lease.tenant, " ", lease.length, "/", lease.size,
      " kind ", Number(lease.kind), " state ", Number(lease.state), " origin ",
      Number(lease.origin), " registration ", Number(lease.registration), " ttl ",
      FormatDuration(lease.ttl), " pid ", lease.holder ? lease.holder->pid : 0, " inode ",
      saved.inode, lease.name.empty() ? "" : " named ", lease.name, lease.linked() ? " linked" : "",
      lease.published() ? " published" : "", lease.writable ? " writable" : "");
  if (const auto& [id, name, job, rank, size] = lease.group; id != 0) {
    text += Cat(" group ", id, ":", job, ":", name, ":", rank, "/", size);
  }
  for (const std::string& name : lease.communicators) text += Cat(" +", name);
  for (const auto& [process, count, first] : saved.holds) {
    text += Cat(" [", process.pid, " ", process.start_time, " ", process.token, " ", process.tenant,
                " x", count, first ? " first]" : "]");
  }
  return text;
}

std::vector<std::string> Leases(const RecordContents& contents) {
  std::vector<std::string> lines;
  lines.reserve(contents.accounts.leases.size());
  for (const auto& [id, saved] : contents.accounts.leases) lines.push_back(Describe(saved));
  return lines;
}

// Everything that was read.
std::string Encoded(const RecordContents& contents) {
  std::string bytes;
  EncodeHead(contents.daemon_id, contents.boot_id, contents.accounts.last_lease, bytes);
  EncodeRules(contents.accounts.rules, bytes);
  for (const auto& [id, saved] : contents.accounts.leases) EncodeLease(saved, bytes);
  for (const auto& [id, saved] : contents.accounts.line) EncodeWaiter(saved, bytes);
  return bytes;
}

TEST(RecordFormat, SampleOfVersion1OpensWhole) {
  const RecordContents contents = DecodeRecord(Sample());
  EXPECT_EQ(contents.ignored_bytes, 0);
  EXPECT_EQ(contents.daemon_id, 0x0123456789abcdef);
  EXPECT_EQ(contents.boot_id, "an earlier boot\n");
  EXPECT_EQ(contents.accounts.last_lease, 30);
  const Rules rules{{{{"host", "*"}, 32 * kMiB}, {{"GPU-0", "uid:1/slurm:7"}, 0}},
                    {{"uid:1", "uid:2"}},
                    {{"GPU-0", PoolState::kCordoned}, {"GPU-1", PoolState::kClosed}}};
  EXPECT_EQ(contents.accounts.rules, rules);
  EXPECT_THAT(
      Leases(contents),
      ElementsAre(
          "1 GPU-0 uid:1 4194304/4194304 kind 1 state 1 origin 2 registration 3 ttl 10s pid 101 "
          "inode 0 group 77:trainer:dp:0/2 +dp +tp [101 1010 101000 uid:1 x1 first]",
          "2 GPU-0 uid:1 4194304/4194304 kind 1 state 4 origin 1 registration 2 ttl 10s pid 102 "
          "inode 0 group 77:trainer:dp:1/2",
          "3 host uid:2 8388608/8388608 kind 2 state 2 origin 0 registration 1 ttl 10s pid 201 "
          "inode 0 [201 2010 201000 uid:2 x1 first]",
          "4 host uid:1 1000000/1048576 kind 3 state 1 origin 1 registration 1 ttl 60s pid 101 "
          "inode 44 named weights linked published [101 1010 101000 uid:1 x1 first] "
          "[201 2010 201000 uid:2 x2]",
          "5 host uid:1 2097152/2097152 kind 4 state 1 origin 1 registration 1 ttl 10s pid 101 "
          "inode 55 named policy linked published writable [101 1010 101000 uid:1 x1 first]",
          "6 host uid:1 1048576/1048576 kind 5 state 1 origin 1 registration 1 ttl 3600s pid 0 "
          "inode 66 named by hand linked published",
          "7 host uid:2 1048576/1048576 kind 1 state 3 origin 1 registration 1 ttl 10s pid 201 "
          "inode 77 group 78::rollout:0/1 [201 2010 201000 uid:2 x1 first]"));

  Accounts accounts = contents.accounts;
  accounts.leases.at(LeaseId{6}).lease.has_slab = true;
  Ledger ledger(TestOptions());
  EXPECT_THAT(ledger.Restore(accounts), IsEmpty());
  EXPECT_EQ(ledger.leases().size(), 7);
  CheckInvariants(ledger);
}

// All but what differs from one run to the next.
std::vector<std::string> Outline(const std::map<LeaseId, SavedLease>& leases) {
  constexpr std::array kNamings = {"", " draft", " linked", " published"};
  std::vector<std::string> lines;
  for (const auto& [id, saved] : leases) {
    const Lease& lease = saved.lease;
    lines.push_back(Cat(Number(id), " ", lease.traits().word, " ", lease.size / kMiB, " MiB ",
                        saved.pool.substr(0, 4), " state ", Number(lease.state), " holds ",
                        saved.holds.size(), " ", lease.group.job, ":", lease.group.name, ":",
                        lease.space, ":", lease.name,
                        lease.version ? Cat(" v", lease.version->number) : "",
                        kNamings.at(Number(lease.naming)), " priority ", saved.priority));
  }
  return lines;
}

void ExpectRegionsAndVersions(const std::string& bytes) {
  const RecordContents contents = DecodeRecord(bytes);
  EXPECT_EQ(contents.ignored_bytes, 0);
  EXPECT_THAT(
      Outline(contents.accounts.leases),
      ElementsAre(
          "1 region 8 MiB GPU- state 1 holds 1 engine:weights:: priority 0",
          "2 parked 2 MiB host state 1 holds 1 engine:weights:: priority 0",
          "3 promise 16 MiB GPU- state 1 holds 1 trainer::: priority 0",
          "4 version 1 MiB host state 1 holds 1 trainer::run:policy v1 priority 0",
          "5 version 1 MiB host state 1 holds 1 trainer::run:policy v2 published priority 0",
          "6 version 1 MiB host state 1 holds 1 trainer::run:policy v3 draft priority 0",
          "7 buffer 1 MiB host state 1 holds 1 trainer::run:notes linked priority 0",
          "8 group 2 MiB GPU- state 4 holds 1 :dp:: priority 0"));
  EXPECT_THAT(Outline(contents.accounts.line),
              ElementsAre("9 promise 64 MiB GPU- state 1 holds 0 ::: priority -3"));

  LedgerOptions options = TestOptions();
  options.pools[1].name = contents.accounts.leases.at(LeaseId{1}).pool;
  Ledger ledger(options);
  EXPECT_THAT(ledger.Restore(contents.accounts), IsEmpty());
  EXPECT_EQ(ledger.leases().size(), 8);
  EXPECT_EQ(ledger.SaveLine().at(0).priority, -3);
  CheckInvariants(ledger);
}

TEST(RecordFormat, SampleOfVersion1WithRegionsAndVersionsOpensWhole) {
  ExpectRegionsAndVersions(Sample("record_v1_regions.bin"));
}

TEST(RecordFormat, SampleOfVersion2OpensWhole) {
  ExpectRegionsAndVersions(Sample("record_v2.bin"));
}

TEST(RecordFormat, WritesAllThatItReads) {
  const RecordContents contents = DecodeRecord(Sample());
  const RecordContents again = DecodeRecord(Encoded(contents));
  EXPECT_EQ(Leases(again), Leases(contents));
  EXPECT_EQ(again.accounts.rules, contents.accounts.rules);
  ExpectRegionsAndVersions(Encoded(DecodeRecord(Sample("record_v1_regions.bin"))));
}

TEST(RecordFormat, ATenantThatWasSpelledTwoWaysIsNoDamage) {
  RecordContents contents = DecodeRecord(Sample());
  contents.accounts.rules = {{{{"host", "uid:0"}, kMiB}, {{"host", "uid:00"}, 2 * kMiB}},
                             {{"uid:0", "uid:00"}}};
  const RecordContents again = DecodeRecord(Encoded(contents));
  EXPECT_EQ(Leases(again), Leases(contents));
  EXPECT_EQ(again.accounts.rules, (Rules{{{{"host", "uid:0"}, kMiB}}}));
}

TEST(RecordFormat, CutAtAnyByteLosesOnlyTheEntryThatWasCut) {
  const std::string sample = Sample();
  const std::vector<std::size_t> at = Boundaries(sample);
  for (std::size_t cut = 0; cut < kFirstLine; ++cut) {
    EXPECT_EQ(DecodeRecord(sample.substr(0, cut)).ignored_bytes, cut);
  }
  std::set<std::string> readings;
  for (std::size_t i = 0; i + 1 < at.size(); ++i) {
    const std::string whole = Encoded(DecodeRecord(sample.substr(0, at[i])));
    readings.insert(whole);
    for (std::size_t cut = at[i]; cut < at[i + 1]; ++cut) {
      const RecordContents contents = DecodeRecord(sample.substr(0, cut));
      ASSERT_EQ(contents.ignored_bytes, cut - at[i]);
      ASSERT_EQ(Encoded(contents), whole) << "cut at " << cut;
    }
  }
  EXPECT_EQ(readings.size(), at.size() - 2);  // The end of lease 8 undoes its start.
}

TEST(RecordFormat, FlippedBitIsNeverTakenForData) {
  const std::string sample = Sample();
  const std::vector<std::size_t> at = Boundaries(sample);
  for (std::size_t bit = 0; bit < 8 * sample.size(); ++bit) {
    std::string bytes = sample;
    const std::size_t byte = bit / 8;
    bytes[byte] = static_cast<char>(bytes[byte] ^ (1 << bit % 8));
    if (byte == kFirstLine - 2 && bytes[byte] > '0' + kRecordVersion && bytes[byte] <= '9') {
      ASSERT_EQ(CodeOf([&] { DecodeRecord(bytes); }), Code::kUnsupported);
    } else if (byte < kFirstLine) {
      ASSERT_EQ(DecodeRecord(bytes).daemon_id, 0) << "bit " << bit;
    } else {
      const std::size_t entry = *(std::ranges::upper_bound(at, byte) - 1);
      ASSERT_EQ(DecodeRecord(bytes).ignored_bytes, sample.size() - entry) << "bit " << bit;
    }
  }
}

TEST(RecordFormat, TailOfZerosIsIgnored) {
  EXPECT_EQ(DecodeRecord(Sample() + std::string(4096, '\0')).ignored_bytes, 4096);
}

class RecordFile : public ::testing::Test {
 protected:
  void Write(const std::string& bytes) const { std::ofstream(path_) << bytes; }

  LeaseId Claim() {
    return ledger_.Request(SessionRequest{session_, kHost, kMiB, {}, {}, {}, {}, Kind::kClaim});
  }
  std::optional<Failure> Update(Record& record) {
    return record.Update(ledger_.TakeEffects(), ledger_, slabs_);
  }

  const commpool::testing::TempDir dir_;
  std::filesystem::path path_ = dir_.path() / "record";
  EventLoop loop_;
  SlabStore slabs_{loop_};
  Ledger ledger_{TestOptions()};
  const SessionId session_ = ledger_.OpenSession({101, "uid:1"});
};

TEST_F(RecordFile, OfALaterVersionIsRefusedClearlyAndLeftAlone) {
  const std::string later = "commpool record 3\n" + Sample().substr(kFirstLine);
  Write(later);
  EXPECT_THAT([&] { Record{path_}; },
              ThrowsMessage<Failure>(AllOf(HasSubstr(path_.native()), HasSubstr("format version 3"),
                                           HasSubstr("reads up to version 2"))));
  EXPECT_EQ(ReadFile(path_), later);
}

TEST_F(RecordFile, OfALaterVersionIsRefusedWhateverFollowsItsNumber) {
  const std::string later = "commpool record 3 zstd\n" + Sample().substr(kFirstLine);
  Write(later);
  EXPECT_THAT([&] { Record{path_}; }, ThrowsMessage<Failure>(HasSubstr("format version 3")));
  EXPECT_EQ(ReadFile(path_), later);
}

TEST_F(RecordFile, OfAnotherBootIsIgnored) {
  Write(Sample());
  Record record(path_);
  EXPECT_THAT(record.TakeAccounts().leases, IsEmpty());
  EXPECT_NE(record.daemon_id(), DecodeRecord(Sample()).daemon_id);
}

TEST_F(RecordFile, OfThisBootGivesTheNextDaemonItsIdAndLeases) {
  Record record(path_);
  for (int i = 0; i < 2; ++i) {
    Claim();
    ASSERT_FALSE(Update(record));
  }
  Record next(path_);
  EXPECT_EQ(next.daemon_id(), record.daemon_id());
  EXPECT_EQ(next.TakeAccounts().leases.size(), 2);
}

TEST_F(RecordFile, DoesNotGrowWithChangesThatAreOutOfDate) {
  Record record(path_);
  const LeaseId id = ledger_.Request(SessionRequest{session_, kHost, kMiB});
  ledger_.SlabCreated(kHost, SlabId{Number(id)});
  ASSERT_FALSE(Update(record));
  const std::vector<std::string> names(200, std::string(250, 'n'));
  for (int i = 0; i < 60; ++i) {
    ledger_.Register(session_, id, Registration::kLocal, names);
    ASSERT_FALSE(Update(record));
    ASSERT_LE(std::filesystem::file_size(path_), kMiB);
  }
  EXPECT_EQ(Record(path_).TakeAccounts().leases.at(id).lease.communicators, names);
}

TEST_F(RecordFile, ThatCouldNotBeWrittenCatchesUp) {
  path_ = dir_.path() / "missing/record";
  Record record(path_);
  const LeaseId id = Claim();
  EXPECT_THAT(Update(record).value().what(), HasSubstr("cannot record the lease"));
  std::filesystem::create_directory(path_.parent_path());
  EXPECT_FALSE(Update(record));
  EXPECT_TRUE(Record(path_).TakeAccounts().leases.contains(id));
}

}  // namespace
}  // namespace commpool::daemon
