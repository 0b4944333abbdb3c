// torch_pinion._C: what does not go through torch.ops.
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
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
#include "python_ext/calls.h"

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
  module.def("choose_device_name", python_calls().choose_device_name);
  module.def("register_backend", python_calls().register_backend);
}

void bind_facts(py::module_& module) {
  module.attr("DRIVER_ABI") = py::make_tuple(PINION_ABI_MAJOR, PINION_ABI_MINOR);
  module.attr("FORMAT_VERSION") = saved::kVersion;
  module.attr("MAX_KEYS") = hash::kMaxKeys;
  module.attr("LEAST_CAPACITY") = hash::Table::kLeastCapacity;
  module.attr("SPARE_TEXT_BYTES") = hash::Table::kSpareTextBytes;
  module.def("vector_path", python_calls().vector_path);
  module.def("driver_devices", python_calls().driver_devices);
}

void bind_devices(py::module_& module) {
  const PythonCalls& calls = python_calls();
  module.def("in_forked_child", calls.in_forked_child);
  module.def("device_count", calls.device_count);
  module.def("device_name", calls.device_name);
  module.def("runs_on_cuda", calls.runs_on_cuda);
  module.def("cpu_addressable", calls.cpu_addressable);
  module.def("fallback_counts", calls.fallback_counts);
  module.def("place_stream", calls.place_stream);
  module.def("extension_address", calls.extension_address);
  module.def("stream_handle", calls.stream_handle);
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

at::Generator generator_at(int32_t index) {
  return python_calls().generator(index);
}

void bind_generators(py::module_& module) {
  module.def("manual_seed",
             [](int32_t index, uint64_t seed) { generator_at(index).set_current_seed(seed); });
  module.def("initial_seed", [](int32_t index) { return generator_at(index).current_seed(); });
  module.def("get_rng_state", [](int32_t index) {
    const at::Tensor state = generator_at(index).get_state();
    return py::bytearray(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  });
  module.def("set_rng_state", [](int32_t index, std::string state) {
    generator_at(index).set_state(
        at::from_blob(state.data(), {static_cast<int64_t>(state.size())}, at::kByte));
  });
}

}  // namespace
}  // namespace pinion

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(pinion::translate_errors);
  pinion::bind_registration(module);
  pinion::bind_facts(module);
  pinion::bind_devices(module);
  pinion::bind_pinned_memory(module);
  pinion::bind_generators(module);
  pinion::python::bind_objects(module);
  pinion::python::bind_races(module);
  pinion::python::bind_tensor_functions(module);
}
