// Text from outside: sizes, durations, labels and cgroups.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "common/failure.h"
#include "daemon/base/cgroup.h"
#include "daemon/base/text.h"
#include "daemon/base/units.h"
#include "daemon/session/tenant.h"
#include "tests/support/temp_dir.h"

namespace commpool::daemon {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

constexpr Bytes kGiB = Bytes{1} << 30;

auto FailsWith(const char* words) {
  return ::testing::ThrowsMessage<Failure>(::testing::HasSubstr(words));
}

Bytes ParseSize(std::string_view text) { return ParseLimit(text, kMaxSize); }

TEST(Cgroups, LimitTheHostOnlyIfTheClientsAreInThem) {
  const testing::TempDir dir;
  const std::filesystem::path& root = dir.path();
  const auto write = [&](const char* name, const char* text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  EXPECT_EQ(SharedMemoryLimit(root), std::nullopt);
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/cgroup.procs", "7\n8\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(SharedMemoryLimit(root), std::nullopt);
  write("sys/fs/cgroup/job/memory.max", "1073741824\n");
  EXPECT_EQ(SharedMemoryLimit(root), kGiB);
  write("sys/fs/cgroup/job/step/cgroup.procs", "7\n");
  EXPECT_EQ(SharedMemoryLimit(root), std::nullopt);

  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "2147483648\n");
  EXPECT_EQ(SharedMemoryLimit(root), 2 * kGiB);
}

TEST(Sizes, AreReadAsPeopleTypeThem) {
  EXPECT_EQ(ParseSize("0"), 0);
  EXPECT_EQ(ParseSize("4097"), 4097);
  EXPECT_EQ(ParseSize("12 B"), 12);
  EXPECT_EQ(ParseSize("512MiB"), kGiB / 2);
  EXPECT_EQ(ParseSize("2G"), 2 * kGiB);
  EXPECT_EQ(ParseSize("2Gi"), 2 * kGiB);
  EXPECT_EQ(ParseSize(" 8 gib "), 8 * kGiB);
  EXPECT_EQ(ParseSize("1.5G"), kGiB * 3 / 2);
  EXPECT_EQ(ParseSize(".5k"), 512);
  EXPECT_EQ(ParseSize("8.2GB"), 8'200'000'000);
  EXPECT_EQ(ParseSize("256T"), kMaxSize);
}

TEST(Sizes, GarbageIsRefused) {
  for (const char* text : {"", " ", "G", ".", "-1", "+1", "1e9", "0x10", "1.5", "1..5G", "1,5G",
                           "2GG", "2 G B", "5%%"}) {
    EXPECT_THAT([&] { ParseSize(text); }, FailsWith("is not a size")) << text;
  }
}

TEST(Sizes, OverflowIsRefusedNotWrapped) {
  for (const char* text : {"257T", "281474976710657", "18446744073709551617", "16777216T",
                           "340282366920938463463374607431768211457"}) {
    EXPECT_THAT([&] { ParseSize(text); }, FailsWith("too large")) << text;
  }
}

TEST(Limits, AreSizesOrPercentages) {
  EXPECT_EQ(ParseLimit("25%", 80 * kGiB), 20 * kGiB);
  EXPECT_EQ(ParseLimit("12.5 %", 80 * kGiB), 10 * kGiB);
  EXPECT_EQ(ParseLimit("100%", 80 * kGiB), 80 * kGiB);
  EXPECT_EQ(ParseLimit("1G", 80 * kGiB), kGiB);
  EXPECT_THAT([] { ParseLimit("100.1%", kGiB); }, FailsWith("the most is 100%"));
  EXPECT_THAT([] { ParseLimit("%", kGiB); }, FailsWith("percentage"));
}

TEST(Durations, NeedAUnitUnlessZero) {
  EXPECT_EQ(ParseDuration("250ms"), 250ms);
  EXPECT_EQ(ParseDuration("90 S"), 90s);
  EXPECT_EQ(ParseDuration("1.5m"), 90s);
  EXPECT_EQ(ParseDuration("2h"), 7200s);
  EXPECT_EQ(ParseDuration("0"), 0s);
  for (const char* text : {"", "10", "0.5", "-1s", "s", "10 parsecs"}) {
    EXPECT_THAT([&] { ParseDuration(text); }, FailsWith("is not a duration")) << text;
  }
  EXPECT_THAT([] { ParseDuration("99999999999999999999999h"); }, FailsWith("too long"));
}

TEST(Durations, ArePrintedSoThatTheyCanBeReadBack) {
  for (const char* text : {"0s", "250ms", "2.5s", "31536000s"}) {
    EXPECT_EQ(FormatDuration(ParseDuration(text)), text);
  }
}

TEST(Labels, AreUtf8OfBoundedLength) {
  EXPECT_NO_THROW(CheckLabel("name", "größe 训练 🙂\n"));
  EXPECT_NO_THROW(CheckLabel("name", std::string(256, 'x')));
  EXPECT_THAT([] { CheckLabel("name", std::string(257, 'x')); }, FailsWith("name is too long"));
  // A stray byte, a cut character, a bad continuation, an overlong form, a surrogate, and a code
  // past Unicode's last.
  for (const char* text :
       {"\x80", "\xe8\xae", "\xc3(", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_THAT([&] { CheckLabel("name", text); }, FailsWith("is not UTF-8"));
  }
}

TEST(Labels, CannotForgeALineOrDriveATerminal) {
  const std::string escaped = Printable("a\nb\x1b[2J\x7f\xc2\x9b\xe2\x80\xa8\xff 训练");
  EXPECT_EQ(escaped, R"(a\nb\x1b[2J\x7f\u009b\u2028\xff 训练)");
  EXPECT_EQ(Printable(escaped), escaped);
}

TEST(Tenants, AreTheUidOutsideAnyJob) {
  EXPECT_EQ(TenantOf(1000, ""), "uid:1000");
  EXPECT_EQ(TenantOf(1000, "0::/user.slice/user-1000.slice/job_7/podman.scope\n"), "uid:1000");
  EXPECT_EQ(TenantOf(0, "0::/system.slice/slurmd.service\n"), "uid:0");
}

TEST(Tenants, AreNarrowedToASlurmJob) {
  EXPECT_EQ(TenantOf(5, "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_1\n"),
            "uid:5/slurm:42");
  EXPECT_EQ(TenantOf(5, "9:name=systemd:/\n4:memory:/slurm_node1/uid_5/job_42/step_batch\n"),
            "uid:5/slurm:42");
}

TEST(Tenants, AreNarrowedToAPodUnderEitherCgroupDriver) {
  const std::string tenant = "uid:0/pod:0f9b1c2d-3e4f-4a5b-8c6d-7e8f9a0b1c2d";
  EXPECT_EQ(TenantOf(0, "0::/kubepods/burstable/pod0f9b1c2d-3e4f-4a5b-8c6d-7e8f9a0b1c2d/ab12\n"),
            tenant);
  EXPECT_EQ(TenantOf(0,
                     "0::/../../kubepods-besteffort-pod0f9b1c2d_3e4f_4a5b_8c6d_7e8f9a0b1c2d.slice/"
                     "cri-containerd-ab12.scope\n"),
            tenant);
}

TEST(Tenants, CannotBeChangedByNamingAnInnerCgroup) {
  EXPECT_EQ(TenantOf(5, "0::/slurmstepd.scope/job_42/step_0/slurm/job_43\n"), "uid:5/slurm:42");
}

}  // namespace
}  // namespace commpool::daemon
