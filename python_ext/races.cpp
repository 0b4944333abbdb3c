// The checks of races and of hidden waits.
#include <string>
#include <string_view>

#include "ops/device/observer.h"
#include "ops/device/waits.h"
#include "python_ext/bindings.h"
#include "python_ext/stacks.h"

namespace pinion::python {
namespace {

py::handle on_wait;  // the GIL guards it

void tell_python(const races::Place& place, std::string_view cause) {
  if (Py_IsInitialized() != 0) {
    const py::gil_scoped_acquire gil;
    on_wait(place.line, place.stack, cause);
  }
}

}  // namespace

void bind_races(py::module_& module) {
  race_check::set_locator({.stack = current_stack, .caller = current_caller});
  py::class_<RaceCheck>(module, "RaceCheck")
      .def(py::init(blocking([] { return std::make_unique<RaceCheck>(); })))
      .def("take", &RaceCheck::take, "is_end"_a)
      .def("close", &RaceCheck::stop);
  module.def("set_folders", &set_folders, "own"_a, "torch"_a, "standard"_a)
      .def("log_races_to", &race_check::log_to, "path"_a)
      .def("allow_waits_on_this_thread", &sync_check::allow_on_this_thread)
      .def("always_waits", &always_waits, "operator"_a)
      .def("begin_ignoring_races", &race_check::begin_ignoring)
      .def("end_ignoring_races", &race_check::end_ignoring)
      .def("mark_accesses", &race_check::mark)
      .def("forget_accesses_since", &race_check::forget_since, "mark"_a)
      .def(
          "listen_for_waits",
          [](const std::optional<py::function>& listener) {
            if (listener && !listener->is(on_wait)) {
              on_wait = listener->inc_ref();  // for as long as operators may run
            }
            listen_for_waits(listener ? tell_python : nullptr);
          },
          "listener"_a);
}

}  // namespace pinion::python
