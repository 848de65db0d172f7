#include "bindings/python/gil.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <memory>
#include <thread>
#include <utility>

#include "bindings/python/bindings.h"
#include "runtime/interrupt.h"

namespace envoi::python {
namespace {

namespace nb = nanobind;

std::atomic<int> unlocked_threads = 0;
std::atomic<bool> is_exiting = false;
/// The only thread on which Python runs signal handlers. It changes only in a forked child.
unsigned long main_thread = 0;
/// What a signal's handler raised, while the call that it stopped unwinds. The GIL guards it.
nb::python_error* interruption = nullptr;

bool should_stop() {
  if (is_exiting) {
    return true;
  }
  if (PyThread_get_thread_ident() != main_thread) {
    return false;
  }
  const nb::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() == 0) {
    return false;
  }
  delete std::exchange(interruption, new nb::python_error());
  return true;
}

/// Makes that exception Python's current one, and tells whether there was any.
bool restore_interruption() {
  const std::unique_ptr<nb::python_error> error(std::exchange(interruption, nullptr));
  if (error != nullptr) {
    error->restore();
  }
  return error != nullptr;
}

void translate_interruption(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const runtime::Interrupted& error) {
    if (!restore_interruption()) {
      PyErr_SetString(PyExc_KeyboardInterrupt, error.what());
    }
  }
}

/// Runs when Python has finished, and before MLX's and CUDA's libraries tear themselves down under
/// any daemon thread that is still in them. No thread can get the GIL now, so no call can begin.
void end_calls() {
  is_exiting = true;
  while (unlocked_threads > 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

/// PyTorch releases the GIL to convert and to free the tensors of a call, and has no defence
/// against being unwound there. Every other cause of termination goes on to the handler that was
/// set.
void spare_unwound_daemons() {
  static const std::terminate_handler kPrevious = std::get_terminate();
  std::set_terminate([] {
    const bool is_daemon = Py_IsInitialized() == 0 && PyThread_get_thread_ident() != main_thread;
    if (is_daemon && !std::current_exception()) {
      sleep_until_exit();
    }
    kPrevious();
  });
}

void forget_other_threads() {
  unlocked_threads = 0;
  main_thread = PyThread_get_thread_ident();
}

}  // namespace

Unlocked::Unlocked() {
  ++unlocked_threads;
  state_ = PyEval_SaveThread();
}

Unlocked::~Unlocked() {
  --unlocked_threads;
  entering_python([this] { PyEval_RestoreThread(state_); });
}

void sleep_until_exit() {
  while (true) {
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

void bind_interruptions(nb::module_& module) {
  const nb::object thread = nb::module_::import_("threading").attr("main_thread")();
  main_thread = nb::cast<decltype(main_thread)>(thread.attr("ident"));
  pthread_atfork(nullptr, nullptr, forget_other_threads);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(spare_unwound_daemons));
  // Python has room for only 32 of these.
  if (Py_AtExit(end_calls) != 0) {
    std::atexit(end_calls);
  }
  runtime::set_interrupt_check(should_stop);
  nb::register_exception_translator(translate_interruption);
  module.def("raise_interruption", [] {
    if (restore_interruption()) {
      throw nb::python_error();
    }
  });
}

}  // namespace envoi::python
