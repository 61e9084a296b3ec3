// Binds functions of a library that is loaded at run time, with the types from its real header.
#pragma once

#include <dlfcn.h>

#include "common/failure.h"

namespace commpool {

// Throws kUnsupported if `library`, a dlopen handle, lacks `symbol`.
template <typename Function>
Function FindSymbol(void* library, const char* symbol) {
  void* address = ::dlsym(library, symbol);
  if (address == nullptr) {
    throw Failure(Code::kUnsupported, "cannot find ", symbol,
                  ": its library is not loaded, or is too old");
  }
  return reinterpret_cast<Function>(address);
}

}  // namespace commpool

// Two levels, so that a name that cuda.h maps to a versioned one (`_v2`) is looked up as that.
#define COMMPOOL_SYMBOL_NAME(name) #name

// Declares a member that points at the function `name`. The struct has a `void* library` above it.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared here.
#define COMMPOOL_BIND(name) \
  decltype(&::name) name = FindSymbol<decltype(&::name)>(library, COMMPOOL_SYMBOL_NAME(name))
// NOLINTEND(bugprone-macro-parentheses)
