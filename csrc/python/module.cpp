// The Python face of the core. aiotensor/_base/_core.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <functional>

#ifndef _WIN32
#include <pthread.h>
#endif

#include "cuda/device.h"
#include "python/copies.h"
#include "python/finalizers.h"
#include "python/interpreter.h"
#include "python/permutation.h"
#include "python/plain_data.h"
#include "python/ref.h"
#include "python/reorder_buffer.h"
#include "python/same_answers.h"
#include "sync/counters.h"
#include "sync/latch.h"
#include "sync/pollers.h"
#include "sync/stream_waiter.h"

namespace nb = nanobind;
using namespace aiotensor;

namespace {

struct Capturing : std::exception {};

void bind_mailbox(nb::module_& module) {
  static constexpr double kLongestWait = 3600;  // seconds; infinity would overflow the clock
  using Self = Ref<Mailbox>;
  nb::class_<Self>(module, "Mailbox")
      .def(
          "__init__", [](Self* self, bool watchable) { new (self) Self{make<Mailbox>(watchable)}; },
          nb::arg("watchable"))
      .def("fileno", [](Self& self) { return self->fileno(); })
      .def(
          "post", [](Self& self, Token token) { return self->post(token); }, nb::arg("token") = 0)
      .def("take", [](Self& self) { return self->take(); })
      .def(
          "wait",
          [](Self& self, double timeout) {
            const WithoutGil released;
            self->wait(Seconds(std::min(timeout, kLongestWait)));
            return self->take();
          },
          nb::arg("timeout") = kLongestWait);
  module.attr("MOST_PER_TURN") = Mailbox::kMostPerTake;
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

void bind_polling(nb::module_& module) {
  using Self = Ref<InlinePoller>;
  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<Self>(module, "InlinePoller")
      .def(
          "__init__",
          [](Self* self, bool watchable) { new (self) Self{make<InlinePoller>(watchable)}; },
          nb::arg("watchable"))
      .def("fileno", [](Self& self) { return self->fileno(); })
      .def("watch", [](Self& self, Ref<Latch>& latch) { self->watch(*latch.shared); })
      .def(
          "poll", [](Self& self) { self->poll(); }, without_gil)
      .def(
          "wait",
          [](Self& self, Ref<Mailbox>& mailbox, double timeout) {
            self->wait(*mailbox.shared, Seconds(timeout));
          },
          without_gil);
  // Only the tests of the schedule call it.
  module.def("waiter_nap", [](double waited, double shortest, double longest) {
    return waiter_nap(Seconds(waited), {Seconds(shortest), Seconds(longest)}).count();
  });
}

std::optional<Ref<Latch>> or_none(std::shared_ptr<Latch> latch) {
  if (!latch) return std::nullopt;
  return Ref<Latch>{std::move(latch)};
}

// `put` and `get` run for every item. A plain method costs half of what nanobind's dispatch does.
template <class Body>
PyObject* call_buffer(PyObject* self, PyObject* const* args, Py_ssize_t count, Body body) noexcept {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a number and an object");
  const std::size_t number = PyLong_AsSize_t(args[0]);
  if (number == static_cast<std::size_t>(-1)) return nullptr;
  try {
    return body(*nb::inst_ptr<ReorderBuffer>(self), number, args[1]).release().ptr();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
}

PyObject* buffer_put(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return call_buffer(self, args, count,
                     [](ReorderBuffer& buffer, std::size_t number, nb::handle item) {
                       return nb::bool_(buffer.put(number, item));
                     });
}

PyObject* buffer_get(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return call_buffer(self, args, count, std::mem_fn(&ReorderBuffer::get));
}

void bind_reorder_buffer(nb::module_& module) {
  const auto method = [](auto* function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
  };
  static PyMethodDef methods[] = {{"put", method(buffer_put), METH_FASTCALL, nullptr},
                                  {"get", method(buffer_get), METH_FASTCALL, nullptr},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};
  nb::class_<ReorderBuffer>(module, "ReorderBuffer", nb::type_slots(slots))
      .def(nb::init<std::size_t>())
      .def("take", &ReorderBuffer::take)
      .def("oldest", &ReorderBuffer::oldest)
      .def("arrival",
           [](ReorderBuffer& self, ReorderBuffer::Number n) { return or_none(self.arrival(n)); })
      .def("room", [](ReorderBuffer& self) { return or_none(self.room()); })
      .def("resize", &ReorderBuffer::resize)
      .def("make_room_for", &ReorderBuffer::make_room_for)
      .def("stop_writers", &ReorderBuffer::stop_writers)
      .def("clear", &ReorderBuffer::clear)
      .def("__len__", &ReorderBuffer::size)
      .def_ro("full", &ReorderBuffer::full)
      .def_ro("chunk", &ReorderBuffer::chunk)
      .def_ro("low", &ReorderBuffer::low)
      .def_rw("heaviest", &ReorderBuffer::heaviest);
}

nb::list permuted(std::uint64_t seed, std::uint64_t length, std::uint64_t place,
                  std::size_t count) {
  const Permutation permutation(seed, length);
  nb::list indices;
  for (; place < length && count > 0; ++place, --count) indices.append(permutation.at(place));
  return indices;
}

// A driver call can block behind another thread's, so none is made with the GIL held.
void bind_cuda(nb::module_& module) {
  const nb::call_guard<WithoutGil> without_gil;
  nb::exception<Capturing>(module, "Capturing");
  nb::class_<Ref<StreamWaiter>>(module, "StreamWaiter")
      .def(
          "place",
          [](Ref<StreamWaiter>& self) {
            if (self->capturing()) throw Capturing();
            return or_none(self->place());
          },
          without_gil)
      .def(
          "capturing", [](Ref<StreamWaiter>& self) { return self->capturing(); }, without_gil)
      .def(
          "poll", [](Ref<StreamWaiter>& self) { self->poll(); }, without_gil)
      .def(
          "depth", [](Ref<StreamWaiter>& self) { return self->depth(); }, without_gil)
      .def("describe", [](Ref<StreamWaiter>&, Status status) { return describe(status); });
  using Self = Ref<Device>;
  nb::class_<Self>(module, "Device")
      .def(
          "__init__",
          [](Self* self, int ordinal, double linger) {
            new (self) Self{make<Device>(ordinal, Seconds(linger))};
          },
          without_gil)
      .def("waiter",
           [](Self& self, std::uintptr_t stream, std::size_t max_events) {
             return Ref<StreamWaiter>{self->waiter(stream, max_events)};
           })
      .def("new_stream", [](Self& self) { return self->new_stream(); }, without_gil);
  module.def("open_driver", [] { driver(); }, without_gil);
  module.def("foreign_context", foreign_context);
  module.def("buffer_id", buffer_id);
  module.def("takes_primary_events", takes_primary_events, without_gil);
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
  bind_polling(module);
  bind_reorder_buffer(module);
  bind_cuda(module);
  bind_copies(module);
  bind_finalizers(module);
  module.def("same_answers", same_answers);
  module.def("counters", [] {
    nb::dict all;
    for (const auto& entry : counters::kAll) {
      all[entry.first] = nb::cpp_function([counter = entry.second] { return (*counter)(); });
    }
    return all;
  });
  module.def("is_plain_data", [](nb::handle object) { return is_plain_data(object.ptr()); });
  module.def("without_atoms", without_atoms);
  module.def("permuted", permuted);
  module.def("leak", [](nb::handle object) { object.inc_ref(); });
  module.def("adopt_thread", [] { our_thread = true; });
  module.def("park_adopted_threads", park_our_threads_on_terminate);
  nb::register_exception_translator(park_if_unwinding);  // the last is the first to be asked
}
