// Keeps threads from aborting the process while Python shuts down.
//
// Before 3.14, Python ends a thread that asks for the GIL during shutdown by unwinding its stack,
// and C++ calls std::terminate if that passes through a destructor. We park such a thread instead,
// as later Pythons do.
#pragma once

#include <Python.h>

#include <chrono>
#include <cstdlib>
#include <exception>
#include <thread>

namespace aiotensor {

[[noreturn]] inline void park() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      park();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

// For nanobind, which catches the unwinding of a thread that was in a call from the core to Python.
// That is no C++ exception, so `error` is then null, and rethrowing it would crash.
inline void park_if_unwinding(const std::exception_ptr& error, void*) {
  if (!error) park();
  std::rethrow_exception(error);
}

// torch retakes the GIL in a destructor that we cannot change, so for our own threads, which may be
// left inside a torch call, std::terminate itself has to do the parking.
inline thread_local bool our_thread = false;

inline void park_our_threads_on_terminate() {
  static const std::terminate_handler previous = std::set_terminate([] {
    if (our_thread) park();
    if (previous) previous();
    std::abort();
  });
}

}  // namespace aiotensor
