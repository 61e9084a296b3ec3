#include "tests/support/subprocess.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <string_view>

#include "common/posix.h"
#include "tests/support/wait.h"

namespace commpool::testing {
namespace {

std::vector<std::string> Merge(const Environment& environment) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!environment.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : environment) entries.push_back(Cat(name, '=', value));
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (std::size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

Subprocess::Subprocess(std::vector<std::string> command, const Environment& environment,
                       const std::map<int, int>& fds) {
  CheckErrno(::access(command.at(0).c_str(), X_OK), "cannot run ", command[0]);
  std::vector<std::string> variables = Merge(environment);
  const std::vector<char*> argv = Pointers(command);
  const std::vector<char*> envp = Pointers(variables);
  // Not posix_spawn, which cannot tie the child's life to ours.
  pid_ = CheckErrno(::fork(), "cannot fork");
  if (pid_ != 0) return;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const auto& [there, here] : fds) {
    ::dup2(here, there);
    ::fcntl(there, F_SETFD, 0);
  }
  ::execve(argv[0], argv.data(), envp.data());
  ::_exit(127);
}

std::optional<int> Subprocess::Poll() {
  int status = 0;
  if (!status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return status_;
}

int Subprocess::Kill(int signal) {
  for (const int next : {signal, SIGKILL}) {
    if (Poll()) break;
    ::kill(pid_, next);
    std::ignore = WaitUntil([&] { return Poll().has_value(); });
  }
  return status_.value_or(128 + SIGKILL);
}

std::string OutputOf(const std::vector<std::string>& command) {
  const Fd file(CheckErrno(::memfd_create("output", MFD_CLOEXEC), "memfd_create"));
  Subprocess child(command, {}, {{STDOUT_FILENO, file.get()}});
  std::ignore = WaitUntil([&] { return child.Poll().has_value(); });
  if (const int status = child.Kill(); status != 0) {
    throw Failure(Code::kInternal, command[0], " ended with status ", status);
  }
  std::string output(CheckErrno(::lseek(file.get(), 0, SEEK_END), "lseek"), '\0');
  CheckErrno(::pread(file.get(), output.data(), output.size(), 0), "pread");
  return output;
}

std::filesystem::path ThisProgram() { return std::filesystem::read_symlink("/proc/self/exe"); }

}  // namespace commpool::testing
