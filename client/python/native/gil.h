// Giving up and taking the GIL, safely at any moment of the interpreter's life.
#pragma once

#include <Python.h>
#include <cxxabi.h>
#include <unistd.h>

namespace commpool::python {

// True once the interpreter has begun to shut down.
bool Finalizing();

// At shutdown CPython ends a thread that asks for the GIL by unwinding its stack. That would abort
// the process in the library's frames, so the thread sleeps here until the process has gone.
void ParkIfEnded(auto call) {
  try {
    call();
  } catch (const abi::__forced_unwind&) {
    for (;;) ::pause();
  }
}

// Runs `call`, which may wait, without the GIL. REQUIRES: this thread has it.
void Unlocked(auto call) {
  PyThreadState* state = PyEval_SaveThread();
  call();
  ParkIfEnded([&] { PyEval_RestoreThread(state); });
}

// Runs `call` with the GIL, whether or not this thread has it.
void Locked(auto call) {
  ParkIfEnded([&] {
    const PyGILState_STATE gil = PyGILState_Ensure();
    call();
    PyGILState_Release(gil);
  });
}

// For a deleter, which may run on any thread, with the GIL or without.
void UnlockedAnywhere(auto call) {
  if (Finalizing() || PyGILState_GetThisThreadState() == nullptr) return call();
  Locked([&] { Unlocked(call); });
}

}  // namespace commpool::python
