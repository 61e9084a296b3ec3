// `commpoolctl doctor`: runs the checks, and prints what they found.
#include <algorithm>
#include <iomanip>
#include <iostream>

#include "daemon/ctl/commands.h"
#include "daemon/ctl/doctor_checks.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/table.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

constexpr int kVerdictWidth = 9;
constexpr int kCheckWidth = 16;
constexpr std::size_t kIndent = kVerdictWidth + kCheckWidth;
constexpr std::size_t kLineWidth = 80;

void Print(const Finding& finding) {
  std::vector<std::string> lines = Wrap(finding.detail, kIndent, kLineWidth);
  lines.front().replace(0, kIndent,
                        Cat(std::left, std::setw(kVerdictWidth), Name(finding.verdict),
                            std::setw(kCheckWidth), finding.check));
  std::vector<std::string> advice = Wrap(finding.advice, kIndent + 3, kLineWidth);
  if (!advice.empty()) advice.front().replace(kIndent, 2, "->");
  std::cout << JoinLines(lines) << JoinLines(advice) << std::flush;
}

}  // namespace

int Doctor(const Options& options) {
  const std::vector<std::string> nccl_files = LoadNcclFiles();
  ReexportProbe probe;

  Findings findings;
  std::size_t printed = 0;
  const auto print_new = [&] {
    while (!options.json && printed < findings.size()) Print(findings[printed++]);
  };
  const Reach reach = CheckDaemon(options.dir, findings);
  print_new();  // The driver may take its time.
  CheckGpus(probe, reach, findings);
  CheckNccl(nccl_files, findings);
  print_new();

  const auto count = [&findings](Verdict verdict) {
    return std::ranges::count(findings, verdict, &Finding::verdict);
  };
  const bool healthy = count(Verdict::kProblem) == 0;
  std::cout << (options.json ? Json(findings, healthy)
                             : Cat("\n", Count(count(Verdict::kProblem), "problem"), ", ",
                                   Count(count(Verdict::kWarning), "warning"), "\n"));
  return healthy ? kDone : kFailed;
}

}  // namespace commpool::daemon::ctl
