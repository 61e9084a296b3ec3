// Blocks what the program that it is preloaded into does with a host slab of one size, for as long
// as the file $COMMPOOL_DIR/gate-ACTION-SIZE exists. Each call that blocks adds a byte to that
// file. The actions are create, free and send.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

namespace {

template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

int RealClose(int fd) {
  static auto* const real = Real<int(int)>("close");
  return real(fd);
}

// 0 unless it is a memfd.
off_t SlabSize(int fd) {
  struct stat file{};
  return ::fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && file.st_nlink == 0 ? file.st_size : 0;
}

void Pass(const char* action, off_t size) {
  const char* dir = std::getenv("COMMPOOL_DIR");
  if (size == 0 || dir == nullptr) return;
  const std::string gate = std::string(dir) + "/gate-" + action + "-" + std::to_string(size);
  const int file = ::open(gate.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  if (::write(file, ".", 1) != 1) std::abort();
  RealClose(file);
  while (::access(gate.c_str(), F_OK) == 0) ::usleep(20'000);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" int ftruncate(int fd, off_t size) noexcept {
  Pass("create", size);
  return Real<int(int, off_t)>("ftruncate")(fd, size);
}

extern "C" int close(int fd) {
  Pass("free", SlabSize(fd));
  return RealClose(fd);
}

extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  const cmsghdr* rights = CMSG_FIRSTHDR(message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    Pass("send", SlabSize(fd));
  }
  return Real<ssize_t(int, const msghdr*, int)>("sendmsg")(socket, message, flags);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
