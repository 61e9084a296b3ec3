// Makes the kernel look older, or sandboxed, to the program that it is preloaded into.
// COMMPOOL_KERNEL_LACKS lists what to take away: SO_PEERPIDFD, pidfd_open, SO_PEERCRED.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kPeerPidfd = 77;

bool Lacks(const char* feature) {
  const char* list = std::getenv("COMMPOOL_KERNEL_LACKS");
  return list != nullptr && std::strstr(list, feature) != nullptr;
}

template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" int getsockopt(int fd, int level, int option, void* value, socklen_t* size) noexcept {
  if (level == SOL_SOCKET && option == kPeerPidfd && Lacks("SO_PEERPIDFD")) {
    errno = ENOPROTOOPT;
    return -1;
  }
  if (level == SOL_SOCKET && option == SO_PEERCRED && Lacks("SO_PEERCRED")) {
    *static_cast<ucred*>(value) = {::getpid(), ::geteuid(), ::getegid()};
    return 0;
  }
  return Real<int(int, int, int, void*, socklen_t*)>("getsockopt")(fd, level, option, value, size);
}

// It passes on six arguments however many there were, as glibc's does, and so may read past them.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" [[gnu::no_sanitize("address")]] long syscall(long number, ...) noexcept {
  if (number == SYS_pidfd_open && Lacks("pidfd_open")) {
    errno = ENOSYS;
    return -1;
  }
  std::array<long, 6> args{};
  va_list list;
  va_start(list, number);
  for (long& arg : args) arg = va_arg(list, long);
  va_end(list);
  static auto* const real = Real<long(long, ...)>("syscall");
  return real(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}
