// Pinned and shared memory.
#include <pinion/pinned_pool.h>
#include <pinion/pinning.h>
#include <pybind11/typing.h>

#include <vector>

#include "backend/drivers/common/background_copy.h"
#include "backend/torch/process_state.h"
#include "ops/memory/growable.h"
#include "ops/memory/pinning.h"
#include "ops/memory/sharing.h"
#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

py::typing::Dict<py::str, py::int_> pinned_stats_by_name() {
  const PinnedStats stats = pinned_stats();
  return py::dict("requested_bytes"_a = stats.requested_bytes,
                  "reserved_bytes"_a = stats.reserved_bytes, "locked_bytes"_a = stats.locked_bytes,
                  "peak_requested_bytes"_a = stats.peak_requested_bytes,
                  "peak_reserved_bytes"_a = stats.peak_reserved_bytes);
}

// Both must be dense CPU tensors with the same layout.
void copy_bytes(const at::Tensor& to, const at::Tensor& from) {
  drivers::background_copy(to.mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
}

}  // namespace

void bind_memory(py::module_& module) {
  module
      .def("pinned_empty",
           blocking([](const std::vector<int64_t>& size, std::optional<at::ScalarType> dtype) {
             return pinned_empty(size, dtype);
           }),
           "size"_a, "dtype"_a)
      .def("pinned_stats", &pinned_stats_by_name)
      .def("trim_pinned", &trim_pinned, py::call_guard<py::gil_scoped_release>())
      .def("pins_with_cuda",
           blocking([] { return pinned_space().driver().cuda_extension() != nullptr; }))
      .def("pin_storage", blocking(&pin_storage), "storage"_a)
      .def("unpin_storage", blocking(&unpin_storage), "storage"_a)
      .def("hold_pinned", blocking(&hold_pinned), "storage"_a)
      .def("is_pinned_storage", blocking(&is_pinned_storage), "storage"_a)
      .def("move_storage", blocking(&move_storage), "storage"_a, "shared"_a)
      .def("is_private_memory", &is_private_memory, "tensor"_a)
      .def("copy_bytes", blocking(&copy_bytes), "to"_a, "source"_a);
}

}  // namespace pinion::python
