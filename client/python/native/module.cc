// commpool._native: the C interface for Python. _native.pyi has the signatures.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "client/python/native/forward.h"

namespace commpool::python {
namespace {

std::atomic<bool> finalizing{false};
// What a signal handler has raised in this thread's call. It is kept apart until that call ends,
// since the call may still have to tell the other ranks, in Python.
thread_local PyObject* interruption = nullptr;

Ref TakeException() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref(value);
}

PyObject* NoteExit() {
  finalizing = true;
  Py_RETURN_NONE;
}

void Warn(const char* message) {
  Locked([&] {
    if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "commpool: %s", message) < 0) {
      PyErr_WriteUnraisable(nullptr);  // Raising on one rank would leave the others waiting.
    }
  });
}

// Runs signal handlers, so that Ctrl-C ends a wait.
int Interrupted() {
  if (::gettid() != ::getpid() || finalizing) return 0;
  if (interruption != nullptr) return 1;
  Locked([] {
    if (PyErr_Occurred() == nullptr && PyErr_CheckSignals() < 0) {
      interruption = TakeException().release();
    }
  });
  return interruption != nullptr ? 1 : 0;
}

PyObject* full_device_handler = nullptr;  // Guarded by the GIL.

void OnFullDevice() {
  if (finalizing) return;
  Locked([] {
    // Raising on one rank would leave the others waiting.
    if (PyErr_Occurred() == nullptr && !Ref(PyObject_CallNoArgs(full_device_handler))) {
      PyErr_WriteUnraisable(full_device_handler);
    }
  });
}

PyObject* SetFullDeviceHandler(PyObject* handler) {
  Py_DecRef(std::exchange(full_device_handler, Py_NewRef(handler)));
  commpool_set_full_device_handler(OnFullDevice);
  Py_RETURN_NONE;
}

struct LastWords {
  pid_t speaker;  // A forked child inherits the handler, and says nothing.
  std::string text;
};

// Whoever takes them out owns them, so the handler never reads what is being freed.
std::atomic<LastWords*> last_words{nullptr};

void OnSigterm(int signal) {
  const LastWords* words = last_words.exchange(nullptr);
  if (words != nullptr && words->speaker == ::getpid()) {
    std::ignore = ::write(STDERR_FILENO, words->text.data(), words->text.size());
  }
  std::ignore = std::raise(signal);
}

// Leaves alone a program that handles the signal itself: it then ends in the usual way.
PyObject* SayOnSigterm(PyObject* bytes) {
  const char* text = PyBytes_AsString(bytes);
  if (text == nullptr) return nullptr;
  delete last_words.exchange(new LastWords{::getpid(), text});
  struct sigaction action{};
  if (::sigaction(SIGTERM, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
    action.sa_handler = OnSigterm;
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    ::sigaction(SIGTERM, &action, nullptr);
  }
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {Entry<SetFullDeviceHandler>("set_full_device_handler"),
                           Entry<NoteExit>("note_exit"),
                           Entry<SayOnSigterm>("say_on_sigterm"),
                           {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "commpool._native", nullptr, -1, functions};

}  // namespace

bool Finalizing() { return finalizing; }

std::nullptr_t Raise(commpool_status status, const char* message) {
  const Ref cause = TakeException();
  Ref error(std::exchange(interruption, nullptr));
  if (!error) {
    const Ref errors(PyImport_ImportModule("commpool._errors"));
    if (!errors) return nullptr;
    error.reset(PyObject_CallMethod(errors.get(), "from_status", "iyO", status, message,
                                    cause ? cause.get() : Py_None));
  }
  if (error) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  return nullptr;
}

Device DeviceOf(const char* name) {
  const char* colon = std::strchr(name, ':');
  return colon != nullptr ? Device{Device::kCuda, std::stoi(colon + 1)} : Device{};
}

bool Read(PyObject* from, std::uint64_t& size) {
  const bool is_text = PyUnicode_Check(from);
  const Ref sizes(is_text ? PyImport_ImportModule("commpool._sizes") : nullptr);
  if (is_text && !sizes) return false;
  const Ref number(is_text ? PyObject_CallMethod(sizes.get(), "to_bytes", "O", from)
                           : PyNumber_Index(from));
  if (!number) return false;
  size = PyLong_AsUnsignedLongLong(number.get());
  if (PyErr_Occurred() == nullptr) return true;
  PyErr_Clear();
  const Ref text(
      PyUnicode_FromFormat("size %S is negative or too large for 64 bits", number.get()));
  if (text) Raise(COMMPOOL_INVALID_ARGUMENT, PyUnicode_AsUTF8AndSize(text.get(), nullptr));
  return false;
}

int ToPointer(PyObject* object, void* pointer) {
  *static_cast<void**>(pointer) = PyLong_AsVoidPtr(object);
  return PyErr_Occurred() == nullptr ? 1 : 0;
}

void FreeObject(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(reinterpret_cast<PyObject*>(type));
}

}  // namespace commpool::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): CPython derives the name from the module's.
PyMODINIT_FUNC PyInit__native() {
  namespace python = commpool::python;
  python::Ref module(PyModule_Create(&python::definition));
  if (!module || !python::AddBufferType(module.get()) || !python::AddGroupType(module.get()) ||
      !python::AddCalls(module.get()) || !python::AddTensorFunctions(module.get()) ||
      PyModule_AddStringConstant(module.get(), "version", commpool_version()) < 0) {
    return nullptr;
  }
  commpool_set_warning_handler(python::Warn);
  commpool_set_interrupt_handler(python::Interrupted);
  return module.release();
}
