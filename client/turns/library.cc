#include "client/turns/library.h"

#include <atomic>

#include "client/turns/base.h"

namespace commpool::turns {
namespace {

constinit thread_local const OwnCalls* own_calls = nullptr;
constinit std::atomic<commpool_interrupt_handler> scripts_interrupt = nullptr;
constinit std::atomic<commpool_full_device_handler> scripts_full_device = nullptr;

int OnInterrupt() {
  if (own_calls != nullptr) return own_calls->ShouldStop() ? 1 : 0;
  const commpool_interrupt_handler handler = scripts_interrupt;
  return handler != nullptr ? handler() : 0;
}

void OnFullDevice() {
  const commpool_full_device_handler handler = scripts_full_device;
  if (own_calls == nullptr && handler != nullptr) handler();
}

Library Load() {
  constexpr const char* kName = "libcommpool.so.0";
  void* handle = ::dlopen(kName, RTLD_NOW | RTLD_NOLOAD);
  if (Dl_info self{}; handle == nullptr && ::dladdr(&scripts_interrupt, &self) != 0) {
    const std::string path = self.dli_fname;
    handle = ::dlopen((path.substr(0, path.rfind('/') + 1) + kName).c_str(), RTLD_NOW);
  }
  if (handle == nullptr) Refuse(::dlerror());
  try {
    const Library library{handle};
    library.commpool_set_interrupt_handler(OnInterrupt);
    return library;
  } catch (const Failure& failure) {
    Refuse(failure.what(), ". Use the commpoolctl of the commpool that the script imports.");
  }
}

}  // namespace

const Library& Lib() {
  static const Library library = Load();
  return library;
}

OwnCalls::OwnCalls(std::function<bool()> stop)
    : stop_(std::move(stop)), outer_(std::exchange(own_calls, this)) {}

OwnCalls::~OwnCalls() { own_calls = outer_; }

extern "C" void commpool_set_interrupt_handler(commpool_interrupt_handler handler) {
  scripts_interrupt = handler;
  Lib();
}

extern "C" void commpool_set_full_device_handler(commpool_full_device_handler handler) {
  scripts_full_device = handler;
  Lib().commpool_set_full_device_handler(handler != nullptr ? OnFullDevice : nullptr);
}

}  // namespace commpool::turns
