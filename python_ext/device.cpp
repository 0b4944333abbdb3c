// Registration, and the registered device.
#include <pinion/options.h>

#include <set>
#include <string>
#include <vector>

#include "backend/hash/vector_path.h"
#include "backend/torch/compat_autograd.h"
#include "backend/torch/compat_sparse.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/registration.h"
#include "ops/aten/driver/guards.h"
#include "ops/aten/driver/operators.h"
#include "ops/aten/fallback_counts.h"
#include "ops/aten/on_cpu.h"
#include "ops/aten/parts/parts.h"
#include "ops/device/register.h"
#include "python_ext/bindings.h"
#include "python_ext/boxed.h"

namespace pinion::python {
namespace {

at::Generator generator_of(int32_t index) {
  runtime().device(index);  // checks the index
  return default_generator(resolve_device(static_cast<c10::DeviceIndex>(index)));
}

void place_stream(int32_t index, int64_t stream_id, const std::vector<int32_t>& cores) {
  runtime().device(index).stream(stream_id).place(cores);
}

void sleep_stream(int32_t index, int64_t stream_id, int64_t nanoseconds) {
  runtime().device(index).stream(stream_id).sleep(std::chrono::nanoseconds(nanoseconds));
}

// For tests that talk to a driver directly.
uintptr_t extension_address(const std::string& name) {
  return reinterpret_cast<uintptr_t>(runtime().driver().api().get_extension(name.c_str()));
}

// `decompose(name, args, kwargs)` returns the results, or none.
void use_decompositions(std::set<std::string> names, const py::function& decompose) {
  const py::handle kept = decompose.inc_ref();  // for as long as operators may run
  set_decompositions(std::move(names), [kept](const c10::OperatorHandle& op, Values inputs) {
    std::vector<at::Tensor> results;
    if (Py_IsInitialized() == 0) {
      return results;
    }
    const py::gil_scoped_acquire gil;
    const auto [args, kwargs] = to_python(op.schema(), inputs);
    for (const py::handle result : kept(c10::toString(op.operator_name()), args, kwargs)) {
      results.push_back(result.cast<MaybeTensor>().value_or(at::Tensor()));
    }
    return results;
  });
}

void set_sparse_data(const at::Tensor& leaf, const at::Tensor& data) {
  compat::set_sparse_data(leaf, data);
  compat::refresh_leaf_shape(leaf);
}

}  // namespace

void bind_device(py::module_& module) {
  module.attr("DRIVER_ABI") = py::make_tuple(PINION_ABI_MAJOR, PINION_ABI_MINOR);
  module.attr("VECTOR_PATH") =
      std::array{"portable", "AVX2", "AVX-512"}.at(static_cast<size_t>(hash::best_vector_path()));
  bind_record(module, "Options", field("driver", &Options::driver),
              field("devices", &Options::devices),
              field("device_memory_limit", &Options::device_memory_limit),
              field("pinned_memory_limit", &Options::pinned_memory_limit),
              field("strict_lock", &Options::strict_lock),
              field("driver_options", &Options::driver_options));
  bind_result(module, "ListedOperator", field("plain", &ListedOperator::plain),
              field("in_place", &ListedOperator::in_place), field("out", &ListedOperator::out),
              field("dtypes", &ListedOperator::dtypes), field("calls", &ListedOperator::calls),
              field("lacks", &ListedOperator::lacks));
  module.def("driver_devices", &driver_devices, "driver"_a)
      .def("choose_device_name", &choose_device_name, "requested"_a)
      .def("register_backend", &register_quietly, "options"_a, "name"_a)
      .def("in_forked_child", &in_forked_child)
      .def("device_count",
           [] { return installed_runtime() != nullptr ? installed_runtime()->device_count() : 0; })
      .def("device_name", [](int32_t index) { return runtime().device(index).name(); })
      .def("cpu_addressable",
           [](int32_t index) { return runtime().device(index).cpu_addressable(); })
      .def("runs_on_cuda", &runs_on_cuda)
      .def("generator", &generator_of, "index"_a)
      .def("fallback_counts", &fallback_counts, "bytes"_a)
      .def("listed_operators", &listed_operators)
      .def("operators_with_parts", &operators_with_parts)
      .def("guard_kernels", &guard_kernels)
      .def("unknown_operators", [] { return unknown_operators(runtime().driver()); })
      .def("set_decompositions", &use_decompositions, "names"_a, "decompose"_a)
      .def("place_stream", &place_stream, "index"_a, "stream_id"_a, "cores"_a)
      .def("sleep_stream", &sleep_stream, "index"_a, "stream_id"_a, "nanoseconds"_a)
      .def("extension_address", &extension_address, "name"_a)
      .def("cpu_alias", blocking(&cpu_alias), "tensor"_a)
      .def("call_on_cpu",
           blocking([](c10::Device device, const std::vector<at::Tensor>& tensors,
                       const std::vector<int64_t>& written, bool waits, const CpuFunction& run) {
             return call_on_cpu(device, tensors, written, waits, run);
           }),
           "device"_a, "tensors"_a, "written"_a, "waits"_a, "function"_a)
      .def("set_sparse_data", blocking(&set_sparse_data), "leaf"_a, "data"_a)
      .def("refresh_leaf_shape", blocking(&compat::refresh_leaf_shape), "leaf"_a);
}

}  // namespace pinion::python
