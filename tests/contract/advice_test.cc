// Warnings of registrations that NCCL will not use. Each is given once in a process.
#include <cstdlib>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

struct Setting {
  const char* name;
  const char* value;
  Registration mode;
  bool warns;
};

void PrintTo(const Setting& setting, std::ostream* out) {
  *out << setting.name << '=' << setting.value;
}

class Advice : public Contract, public ::testing::WithParamInterface<Setting> {};

std::vector<std::string> warnings;

TEST_P(Advice, NamesTheSettingOnce) {
  SKIP_UNLESS_SIM();
  if (GpuCount() < 2) GTEST_SKIP() << "ranks that share a GPU get a warning for that";
  InTwoRanks([](Trainer& trainer) {
    const Setting& setting = GetParam();
    ::setenv(setting.name, setting.value, 1);
    commpool_set_warning_handler([](const char* message) { warnings.emplace_back(message); });
    for (int i = 0; i < 2; ++i) {
      Group group = trainer.Open(setting.mode);
      trainer.Connect(group);
    }
    ASSERT_EQ(warnings.size(), setting.warns ? 1 : 0);
    EXPECT_THAT(warnings, ::testing::Each(::testing::HasSubstr(setting.name)));
  });
}

INSTANTIATE_TEST_SUITE_P(
    Settings, Advice,
    ::testing::Values(Setting{"NCCL_LOCAL_REGISTER", "0", Registration::kLocal, true},
                      Setting{"NCCL_LOCAL_REGISTER", "1", Registration::kLocal, false},
                      Setting{"NCCL_LOCAL_REGISTER", "0", Registration::kNone, false},
                      Setting{"NCCL_P2P_USE_CUDA_MEMCPY", "1", Registration::kLocal, true},
                      Setting{"NCCL_PROTO", "LL,LL128", Registration::kLocal, true},
                      Setting{"NCCL_PROTO", "^simple", Registration::kLocal, true},
                      Setting{"NCCL_PROTO", "^LL128", Registration::kLocal, false},
                      Setting{"NCCL_CUMEM_ENABLE", "0", Registration::kLocal, true},
                      Setting{"NCCL_P2P_DISABLE", "1", Registration::kLocal, true},
                      Setting{"NCCL_WIN_ENABLE", "0", Registration::kSymmetric, true},
                      Setting{"NCCL_WIN_ENABLE", "0", Registration::kLocal, false},
                      Setting{"NCCL_CUMEM_ENABLE", "0", Registration::kSymmetric, true}));

TEST_F(Advice, NamesWhatKeepsRegistrationOffTheNetwork) {
  SKIP_UNLESS_SIM();
  if (GpuCount() < 2) GTEST_SKIP() << "ranks that share a GPU get a warning for that";
  InTwoRanks([](Trainer& trainer) {
    const DaemonProcess own_node;
    ::setenv("COMMPOOL_SIM_NCCL_VERSION", "22809", 1);
    commpool_set_warning_handler([](const char* message) { warnings.emplace_back(message); });
    for (const Registration mode : {Registration::kLocal, Registration::kSymmetric}) {
      Group group = Session::Connect(own_node.dir()).OpenGroup(trainer.Options(mode));
      trainer.Connect(group);
    }
    using ::testing::HasSubstr;
    EXPECT_THAT(warnings, ::testing::ElementsAre(HasSubstr("PXN"), HasSubstr("2.29.2")));
  });
}

}  // namespace
}  // namespace commpool::testing
