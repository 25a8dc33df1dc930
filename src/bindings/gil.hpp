#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

namespace shardwise::bindings {

/// Releases the GIL for a scope.
///
/// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which aborts the
/// process when it meets a destructor such as that of nanobind's guard. This one parks the thread instead.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { acquire(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  /// Runs Python's signal handlers, so that Ctrl-C ends a wait.
  void check_signals() {
    acquire();
    std::exception_ptr raised;
    if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nanobind::python_error());
    state_ = PyEval_SaveThread();
    if (raised) std::rethrow_exception(raised);
  }

 private:
  void acquire() noexcept {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      while (true) pause();
    }
  }

  PyThreadState* state_;
};

}  // namespace shardwise::bindings
