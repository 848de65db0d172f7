#pragma once

#include <nanobind/nanobind.h>

#include <array>

/// Threads on their way out of Python and back: the GIL, Ctrl-C, and the interpreter's exit.
namespace envoi::python {

/// Releases the GIL for a while. Use it in place of nanobind's guard, which aborts the process if a
/// daemon thread comes back while Python exits. The exit waits for all such stretches to end.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

[[noreturn]] void sleep_until_exit();

/// Runs `action`, a call of Python's C API in which the thread may have to take the GIL again.
///
/// Once Python is exiting, it ends such a thread with pthread_exit. That unwinds the stack, which
/// would run our destructors without the GIL, and abort at the first frame that may not throw. The
/// thread sleeps instead, as Python itself has it do from 3.14 on.
template <class Action>
auto entering_python(const Action& action) {
  try {
    return action();
  } catch (...) {
    sleep_until_exit();
  }
}

/// `function(arguments...)`, for a function that is written in Python.
template <class... Handles>
nanobind::object call_python(nanobind::handle function, Handles... arguments) {
  const std::array<PyObject*, sizeof...(Handles)> objects = {arguments.ptr()...};
  PyObject* result = entering_python(
      [&] { return PyObject_Vectorcall(function.ptr(), objects.data(), objects.size(), nullptr); });
  if (result == nullptr) {
    throw nanobind::python_error();
  }
  return nanobind::steal(result);
}

}  // namespace envoi::python
