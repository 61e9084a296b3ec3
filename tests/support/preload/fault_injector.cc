// Preloaded into a daemon or a client, it makes the k-th system, driver or NCCL call of commpool's
// own code fail, or kills or stops the process after its k-th message. $COMMPOOL_FAULTS names a
// file of one Control, through which a test sets k from outside.
//
// Calls that only free something are left alone: nothing could roll their failure back.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

struct Control {
  std::atomic<std::int64_t> countdown;  // The call that takes it from 1 to 0 is hit.
  std::int64_t signal;                  // If not 0, what the process gets after a message.
  std::array<char, 48> only;            // If not empty, calls of any other name do not count.
  std::array<char, 48> hit;             // The name of the call that was hit.
};

Control* control = nullptr;

[[gnu::constructor]] void MapControl() {
  const char* path = std::getenv("COMMPOOL_FAULTS");
  const int fd = path != nullptr ? ::open(path, O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) return;
  control = static_cast<Control*>(
      ::mmap(nullptr, sizeof(Control), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  ::close(fd);
}

bool Armed(bool to_signal) {
  return control != nullptr && control->countdown > 0 && (control->signal != 0) == to_signal;
}

bool Hit(std::string_view name) {
  if (control->only[0] != '\0' && name != control->only.data()) return false;
  if (control->countdown.fetch_sub(1) != 1) return false;
  name.copy(control->hit.data(), control->hit.size() - 1);
  return true;
}

bool IsIn(const void* code, std::string_view file) {
  Dl_info object{};
  return ::dladdr(code, &object) != 0 &&
         std::string_view(object.dli_fname).find(file) != std::string_view::npos;
}

bool IsOurs(const void* code) { return IsIn(code, "/commpoold") || IsIn(code, "/libcommpool.so"); }

using Arguments = std::array<long, 6>;

// Every one of these calls takes at most six words, and returns -1 when it fails.
long Intercept(const char* name, void* real, const void* caller, const Arguments& a) {
  const std::string_view call = name;
  const bool starts_thread = call == "pthread_create";
  const bool frees = call == "epoll_ctl" && static_cast<int>(a[1]) == EPOLL_CTL_DEL;
  if (Armed(false) && !frees && (starts_thread ? IsIn(caller, "libstdc++") : IsOurs(caller)) &&
      Hit(call)) {
    errno = ENOMEM;
    return starts_thread ? EAGAIN : -1;
  }
  using Function = long (*)(long, long, long, long, long, long);
  const long result = reinterpret_cast<Function>(real)(a[0], a[1], a[2], a[3], a[4], a[5]);
  if (Armed(true) && call.ends_with("msg") && result > 0 && IsOurs(caller) && Hit(call)) {
    ::kill(::getpid(), static_cast<int>(control->signal));
  }
  return result;
}

}  // namespace

// The simulated driver asks this before each call.
extern "C" bool commpool_fault_is_due(const char* name) {
  if (!Armed(false)) return false;
  for (const char* frees : {"Release", "Destroy", "Free", "Unmap", "Pop", "Exchange", "GetError"}) {
    if (std::strstr(name, frees) != nullptr) return false;
  }
  return Hit(name);
}

#define COMMPOOL_INTERCEPT(name)                                                    \
  extern "C" long Intercept_##name(long, long, long, long, long, long) asm(#name);  \
  long Intercept_##name(long a, long b, long c, long d, long e, long f) {           \
    static void* const real = ::dlsym(RTLD_NEXT, #name);                            \
    return Intercept(#name, real, __builtin_return_address(0), {a, b, c, d, e, f}); \
  }

COMMPOOL_INTERCEPT(accept4)
COMMPOOL_INTERCEPT(connect)
COMMPOOL_INTERCEPT(epoll_ctl)
COMMPOOL_INTERCEPT(fchmod)
COMMPOOL_INTERCEPT(fcntl)
COMMPOOL_INTERCEPT(fstat)
COMMPOOL_INTERCEPT(ftruncate)
COMMPOOL_INTERCEPT(getrlimit)
COMMPOOL_INTERCEPT(getsockopt)
COMMPOOL_INTERCEPT(madvise)
COMMPOOL_INTERCEPT(memfd_create)
COMMPOOL_INTERCEPT(mmap)
COMMPOOL_INTERCEPT(open)
COMMPOOL_INTERCEPT(poll)
COMMPOOL_INTERCEPT(pthread_create)
COMMPOOL_INTERCEPT(read)
COMMPOOL_INTERCEPT(recvmsg)
COMMPOOL_INTERCEPT(rename)
COMMPOOL_INTERCEPT(sendmsg)
COMMPOOL_INTERCEPT(setsockopt)
COMMPOOL_INTERCEPT(socket)
COMMPOOL_INTERCEPT(socketpair)
COMMPOOL_INTERCEPT(stat)
COMMPOOL_INTERCEPT(write)
