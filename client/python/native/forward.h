// Makes a Python function of a C or C++ one, by its type.
#pragma once

#include <tuple>
#include <utility>

#include "client/python/native/group.h"
#include "client/python/native/handle.h"

namespace commpool::python {

// Each reads one argument, and returns false, having raised, if it is no good.
inline bool Read(PyObject* from, bool& to) {
  const int truth = PyObject_IsTrue(from);
  to = truth > 0;
  return truth >= 0;
}
inline bool Read(PyObject* from, std::int32_t& to) { return PyArg_Parse(from, "i", &to) != 0; }
inline bool Read(PyObject* from, std::uint32_t& to) { return PyArg_Parse(from, "I", &to) != 0; }
inline bool Read(PyObject* from, std::int64_t& to) { return PyArg_Parse(from, "l", &to) != 0; }
inline bool Read(PyObject* from, double& to) { return PyArg_Parse(from, "d", &to) != 0; }
inline bool Read(PyObject* from, const char*& to) { return PyArg_Parse(from, "z", &to) != 0; }
inline bool Read(PyObject* from, void*& to) { return ToPointer(from, &to) != 0; }
inline bool Read(PyObject* from, PyObject*& to) { return PyArg_Parse(from, "O", &to) != 0; }
bool Read(PyObject* from, std::uint64_t& size);  // It may be text, such as "6GiB".
inline bool Read(PyObject* from, Group*& to) {
  return PyArg_Parse(from, "O!", Group::type, &to) != 0;
}
inline bool Read(PyObject* from, commpool_group*& to) {
  Group* group = nullptr;
  if (Read(from, group)) to = group->handle;
  return group != nullptr;
}

// Each makes the result of a call from its output.
inline PyObject* ToPython(std::int32_t flag) { return PyBool_FromLong(flag); }
template <std::same_as<std::uint64_t> Number>
PyObject* ToPython(Number number) {
  return PyLong_FromUnsignedLongLong(number);
}
PyObject* ToPython(HasKind auto* handle) { return NewCapsule(handle); }
PyObject* ToPython(const commpool_allocator& functions);
PyObject* ToPython(const commpool_registration_info& info);
PyObject* ToPython(const commpool_region_stats& stats);
PyObject* ToPython(const commpool_stats& stats);

// What is passed for a parameter of type T, for the length of a call.
template <typename T>
struct Argument {
  bool Take(PyObject* const* given) { return Read(*given, value); }
  T get() const { return value; }
  T value{};
};

// A number, or None.
template <>
struct Argument<const std::int64_t*> {
  bool Take(PyObject* const* given) {
    none = *given == Py_None;
    return none || Read(*given, value);
  }
  const std::int64_t* get() const { return none ? nullptr : &value; }
  std::int64_t value = 0;
  bool none = true;
};

template <HasKind T>
struct Argument<T*> {
  Argument() { ++Handle::calls_here; }
  Argument(const Argument&) = delete;
  ~Argument() { --Handle::calls_here; }

  bool Take(PyObject* const* given) {
    const auto kind = KindOf(get());
    const auto* handle = static_cast<Handle*>(PyCapsule_GetPointer(*given, kind.name));
    if (handle == nullptr) return false;
    value = handle->pointer;
    if (!value) Raise(COMMPOOL_FAILED_PRECONDITION, kind.if_closed);
    return value != nullptr;
  }
  T* get() const { return static_cast<T*>(value.get()); }
  std::shared_ptr<void> value;
};

template <typename T>
concept Output = std::is_same_v<T, commpool_buffer*> ||
                 (!std::is_const_v<T> && requires(T& value) { ToPython(value); });

template <Output T>
struct Argument<T*> {
  bool Take(PyObject* const* /*given*/) {
    if constexpr (requires { value.struct_size; }) value.struct_size = sizeof value;
    return true;
  }
  T* get() { return &value; }
  T value{};
};

template <typename Result, typename... Ts, std::size_t... i>
PyObject* Invoke(Result (*function)(Ts...), [[maybe_unused]] PyObject* const* given,
                 std::size_t count, std::index_sequence<i...> /*places*/) {
  constexpr std::size_t kInputs =
      (0 + ... + (std::is_pointer_v<Ts> && Output<std::remove_pointer_t<Ts>> ? 0 : 1));
  if (count != kInputs) return PyErr_Format(PyExc_TypeError, "expected %zu arguments", kInputs);
  [[maybe_unused]] std::tuple<Argument<Ts>...> arguments;
  if (!(std::get<i>(arguments).Take(given + i) && ...)) return nullptr;
  const auto call = [&] { return function(std::get<i>(arguments).get()...); };
  if constexpr (std::is_same_v<Result, PyObject*>) {
    return call();
  } else if constexpr (std::is_integral_v<Result>) {
    return PyLong_FromUnsignedLongLong(call());
  } else if constexpr (std::is_void_v<Result>) {
    Unlocked(call);
    Py_RETURN_NONE;
  } else if constexpr (kInputs == sizeof...(Ts)) {
    return NoneIf(Call(call));
  } else if constexpr ((std::is_same_v<Ts, commpool_buffer**> || ...)) {
    if (!Call(call)) return nullptr;
    const Device device = DeviceOf(std::get<1>(arguments).value);  // It follows the session.
    return NewBuffer(Py_None, std::get<kInputs>(arguments).value, device, nullptr);
  } else {
    return Call(call) ? ToPython(std::get<kInputs>(arguments).value) : nullptr;
  }
}

// The entry for `function` in a module's table. It takes the function's inputs, by position.
//
// A function that returns a PyObject* or a number runs with the GIL, and any other without it. A
// status other than OK is raised. If the last parameter is an output, that is the result.
template <auto function>
PyMethodDef Entry(const char* name) noexcept {
  const auto entry = [](PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
    return [&]<typename Result, typename... Ts>(Result (*typed)(Ts...)) {
      return Invoke(typed, given, count, std::index_sequence_for<Ts...>());
    }(function);
  };
  return {name, Erase(+entry), METH_FASTCALL, nullptr};
}

}  // namespace commpool::python
