#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <future>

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

  /// Takes the GIL back for the length of `action`.
  template <class Action>
  void with_gil(const Action& action) {
    acquire();
    std::exception_ptr raised;
    try {
      action();
    } catch (const std::exception&) {
      raised = std::current_exception();
    }
    state_ = PyEval_SaveThread();
    if (raised) std::rethrow_exception(raised);
  }

  /// Runs Python's signal handlers, so that Ctrl-C ends a wait.
  void check_signals() {
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    });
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

/// Runs `action` on a thread of its own, so that the caller's current GPU stays what PyTorch takes it to be.
template <class Action>
auto aside(const Action& action) {
  const WithoutGil released;
  return std::async(std::launch::async, action).get();
}

}  // namespace shardwise::bindings
