// The Python face of the core. aiotensor/_core.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>

#ifndef _WIN32
#include <pthread.h>
#endif

#include "counters.h"
#include "cuda.h"
#include "interpreter.h"
#include "lane.h"
#include "latch.h"
#include "mailbox.h"
#include "shelf.h"

namespace nb = nanobind;
using namespace aiotensor;

namespace {

// nanobind's own shared_ptr support would have the last owner take the GIL, and that can be a
// waiter.
template <class T>
struct Ref {
  std::shared_ptr<T> shared;
  T* operator->() const { return shared.get(); }
};

struct Capturing : std::exception {};

void bind_mailbox(nb::module_& module) {
  using Self = Ref<Mailbox>;
  nb::class_<Self>(module, "Mailbox")
      .def(
          "__init__", [](Self* self, bool watchable) { new (self) Self{make<Mailbox>(watchable)}; },
          nb::arg("watchable"))
      .def("fileno", [](Self& self) { return self->fileno(); })
      .def("post", [](Self& self, Token token) { self->post(token); })
      .def("take", [](Self& self) { return self->take(); })
      .def(
          "wait",
          [](Self& self, std::optional<double> timeout) {
            const WithoutGil released;
            self->wait(timeout ? std::optional(Seconds(*timeout)) : std::nullopt);
          },
          nb::arg("timeout").none());
}

void bind_latch(nb::module_& module) {
  using Self = Ref<Latch>;
  nb::class_<Self>(module, "Latch")
      .def("__init__", [](Self* self) { new (self) Self{make<Latch>()}; })
      .def_prop_ro("status", [](Self& self) { return self->status(); })
      .def_prop_ro("seconds_since_finish", [](Self& self) { return self->since_finish().count(); })
      .def("finish", [](Self& self, Status status) { self->finish(status); })
      .def("follow",
           [](Self& self, const std::vector<Self>& parts) {
             std::vector<std::shared_ptr<Latch>> latches;
             for (const Self& part : parts) latches.push_back(part.shared);
             self->follow(latches);
           })
      .def("notify",
           [](Self& self, Ref<Mailbox>& to, Token token) { self->notify(to.shared, token); })
      .def("forget", [](Self& self, Token token) { self->forget(token); });
  module.attr("DONE") = kDone;
  module.attr("PENDING") = kPending;
  module.attr("INHERITED") = kInherited;
}

std::optional<Ref<Latch>> or_none(std::shared_ptr<Latch> latch) {
  if (!latch) return std::nullopt;
  return Ref<Latch>{std::move(latch)};
}

// `put` and `get` run for every item. A plain method costs half of what nanobind's dispatch does.
template <class Body>
PyObject* call_shelf(PyObject* self, PyObject* const* args, Py_ssize_t count, Body body) noexcept {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a number and an object");
  const std::size_t number = PyLong_AsSize_t(args[0]);
  if (number == static_cast<std::size_t>(-1)) return nullptr;
  try {
    return body(*nb::inst_ptr<Shelf>(self), number, args[1]).release().ptr();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

PyObject* shelf_put(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return call_shelf(self, args, count, [](Shelf& shelf, std::size_t number, nb::handle item) {
    return nb::bool_(shelf.put(number, item));
  });
}

PyObject* shelf_get(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return call_shelf(self, args, count, std::mem_fn(&Shelf::get));
}

void bind_shelf(nb::module_& module) {
  const auto method = [](auto* function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  };
  static PyMethodDef methods[] = {{"put", method(shelf_put), METH_FASTCALL, nullptr},
                                  {"get", method(shelf_get), METH_FASTCALL, nullptr},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};
  nb::class_<Shelf>(module, "Shelf", nb::type_slots(slots))
      .def(nb::init<>())
      .def("take", &Shelf::take)
      .def("arrival", [](Shelf& self, Shelf::Number n) { return or_none(self.arrival(n)); })
      .def("room", [](Shelf& self) { return or_none(self.room()); })
      .def("wake_all", &Shelf::wake_all)
      .def("clear", &Shelf::clear)
      .def("__len__", &Shelf::size)
      .def_rw("full", &Shelf::full)
      .def_rw("low", &Shelf::low)
      .def_rw("heaviest", &Shelf::heaviest);
}

// A driver call can block behind another thread's, so none is made with the GIL held.
void bind_cuda(nb::module_& module) {
  const nb::call_guard<WithoutGil> without_gil;
  nb::exception<Capturing>(module, "Capturing");
  nb::class_<Ref<Lane>>(module, "Lane")
      .def(
          "place",
          [](Ref<Lane>& self) {
            if (self->capturing()) throw Capturing();
            return or_none(self->place());
          },
          without_gil)
      .def(
          "capturing", [](Ref<Lane>& self) { return self->capturing(); }, without_gil)
      .def(
          "poll", [](Ref<Lane>& self) { self->poll(); }, without_gil)
      .def(
          "depth", [](Ref<Lane>& self) { return self->depth(); }, without_gil)
      .def("describe", [](Ref<Lane>&, Status status) { return describe(status); });
  using Self = Ref<Device>;
  nb::class_<Self>(module, "Device")
      .def(
          "__init__", [](Self* self, int ordinal) { new (self) Self{make<Device>(ordinal)}; },
          without_gil)
      .def("lane",
           [](Self& self, std::uintptr_t stream, std::size_t max_events, double linger) {
             return Ref<Lane>{self->lane(stream, max_events, Seconds(linger))};
           })
      .def("new_stream", [](Self& self) { return self->new_stream(); }, without_gil);
  module.def("open_driver", [] { driver(); }, without_gil);
  module.def("exchange_capture_mode", [](int mode) {
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
  });
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // waits may be pending at exit
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] {
    ++fork_depth;
    for (const auto& entry : counters::kAll) entry.second->reset();
  });
#endif
  bind_mailbox(module);
  bind_latch(module);
  bind_shelf(module);
  bind_cuda(module);
  module.def("counters", [] {
    nb::dict all;
    for (const auto& entry : counters::kAll) {
      all[entry.first] = nb::cpp_function([counter = entry.second] { return (*counter)(); });
    }
    return all;
  });
  module.def("leak", [](nb::handle object) { object.inc_ref(); });
  module.def("adopt_thread", [] { our_thread = true; });
  module.def("park_adopted_threads", park_our_threads_on_terminate);
}
