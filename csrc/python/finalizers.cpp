#include "python/finalizers.h"

#include <memory>
#include <utility>

#include "cuda/copier.h"
#include "python/ref.h"
#include "sync/latch.h"

namespace nb = nanobind;

namespace aiotensor {
namespace {

struct Interruption {
  nb::python_error error;
  unsigned long thread;
};

// Python makes a pending call on the main thread, at the same places as it runs signal handlers,
// and raises its error there. An error from another thread was no signal's, and is only printed.
int raise_again(void* pending) {
  const std::unique_ptr<Interruption> interruption(static_cast<Interruption*>(pending));
  interruption->error.restore();
  if (interruption->thread == PyThread_get_thread_ident()) return -1;
  PyErr_WriteUnraisable(nullptr);
  return 0;
}

// An error that a second try does not repeat came from a signal's handler.
// Its callers own no reference meanwhile, which the exit's unwinding would drop without the GIL.
void run_finalizer(nb::handle finalize, nb::handle object) {
  try {
    finalize(object);
  } catch (nb::python_error& error) {
    finalize(object);
    auto* pending = new Interruption{std::move(error), PyThread_get_thread_ident()};
    if (Py_AddPendingCall(raise_again, pending) != 0) {
      const std::unique_ptr<Interruption> refused(pending);
      throw std::move(refused->error);
    }
  }
}

// It is None if Ctrl-C came before the constructor had set it.
bool is_unfinished(nb::handle latch) {
  return !latch.is_none() && nb::cast<Ref<Latch>&>(latch)->status() != kDone;
}

}  // namespace

void bind_finalizers(nb::module_& module) {
  module.def("finalizer", [](nb::object finalize) {
    return nb::cpp_function([finalize](nb::handle self) { run_finalizer(finalize, self); },
                            nb::is_method());
  });
  module.def("finalizer_unless_done", [](nb::object finalize) {
    const nb::object name = nb::steal(PyUnicode_InternFromString("latch"));
    return nb::cpp_function(
        [finalize, name](nb::handle self) {
          if (is_unfinished(nb::getattr(self, name, nb::none()))) run_finalizer(finalize, self);
        },
        nb::is_method());
  });
  module.def("free_unless_faulted",
             [](Copier& copier, nb::dict table, nb::handle key, nb::handle kept, nb::set launchers,
                nb::handle free_later, nb::handle) {
               nb::del(table[key]);
               if (copier.has_faulted()) {
                 kept.inc_ref();
               } else if (launchers.size() > 0) {
                 run_finalizer(free_later, kept);
               }
             });
}

}  // namespace aiotensor
