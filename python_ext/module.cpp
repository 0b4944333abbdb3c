// torch_pinion._C: what does not go through torch.ops.
#include <ATen/core/Tensor.h>
#include <pinion/options.h>
#include <pinion/pinned_pool.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <string>

#include "backend/hash/layout.h"
#include "backend/runtime/driver.h"
#include "ops/hash/saved.h"
#include "ops/hash/table.h"
#include "python_ext/bindings.h"

namespace py = pybind11;

namespace pinion {
namespace {

void translate_errors(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) {
      std::rethrow_exception(thrown);
    }
  } catch (const c10::ValueError& error) {
    py::set_error(PyExc_ValueError, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const DriverError& error) {
    py::set_error(error.status() == PINION_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError,
                  error.what());
  }
}

void bind_registration(py::module_& module) {
  py::class_<Options>(module, "Options")
      .def(py::init<>())
      .def_readwrite("driver", &Options::driver)
      .def_readwrite("devices", &Options::devices)
      .def_readwrite("device_memory_limit", &Options::device_memory_limit)
      .def_readwrite("pinned_memory_limit", &Options::pinned_memory_limit)
      .def_readwrite("strict_lock", &Options::strict_lock)
      .def_readwrite("driver_options", &Options::driver_options);
}

void bind_facts(py::module_& module) {
  module.attr("DRIVER_ABI") = py::make_tuple(PINION_ABI_MAJOR, PINION_ABI_MINOR);
  module.attr("FORMAT_VERSION") = saved::kVersion;
  module.attr("MAX_KEYS") = hash::kMaxKeys;
  module.attr("LEAST_CAPACITY") = hash::Table::kLeastCapacity;
  module.attr("SPARE_TEXT_BYTES") = hash::Table::kSpareTextBytes;
}

void bind_pinned_memory(py::module_& module) {
  module.def("trim_pinned", &trim_pinned, py::call_guard<py::gil_scoped_release>());
  module.def("pinned_stats", [] {
    const PinnedStats stats = pinned_stats();
    py::dict result;
    result["requested_bytes"] = stats.requested_bytes;
    result["reserved_bytes"] = stats.reserved_bytes;
    result["locked_bytes"] = stats.locked_bytes;
    result["peak_requested_bytes"] = stats.peak_requested_bytes;
    result["peak_reserved_bytes"] = stats.peak_reserved_bytes;
    return result;
  });
}

}  // namespace
}  // namespace pinion

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(pinion::translate_errors);
  pinion::bind_registration(module);
  pinion::bind_facts(module);
  pinion::bind_pinned_memory(module);
  pinion::python::bind_arrow(module);
  pinion::python::bind_builtin_types(module);
  pinion::python::bind_objects(module);
  pinion::python::bind_races(module);
  pinion::python::bind_calls(module);
}
