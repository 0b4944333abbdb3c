// What Python needs of tensors beyond the operators: the calls that are never traced. Each releases
// the GIL, and raises and warns as PyTorch's own functions do.
#include <pinion/pinning.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <vector>

#include "backend/drivers/common/background_copy.h"
#include "backend/torch/compat_sparse.h"
#include "python_ext/bindings.h"
#include "python_ext/calls.h"

namespace pinion::python {
namespace {

using at::Tensor;

template <class Function>
void define(py::module_& module, const char* name, Function function) {
  module.def(name, torch::wrap_pybind_function_no_gil(std::move(function)));
}

// A leaf's node in the graph keeps the shape that the leaf had, and refuses other gradients.
void refresh_leaf_shape(const Tensor& leaf) {
  if (const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf)) {
    node->clear_input_metadata();
    node->add_input_metadata(leaf);
  }
}

void set_sparse_data(const Tensor& leaf, const Tensor& data) {
  compat::set_sparse_data(leaf, data);
  refresh_leaf_shape(leaf);
}

// Both are CPU tensors without gaps, and have one layout.
void copy_bytes(const Tensor& to, const Tensor& from) {
  drivers::background_copy(to.mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
}

}  // namespace

void bind_tensor_functions(py::module_& module) {
  const PythonCalls& calls = python_calls();
  define(module, "pin_storage", calls.pin_storage);
  define(module, "unpin_storage", calls.unpin_storage);
  define(module, "hold_pinned", calls.hold_pinned);
  define(module, "pins_with_cuda", calls.pins_with_cuda);
  define(module, "is_pinned_storage", calls.is_pinned_storage);
  define(module, "cpu_alias", calls.cpu_alias);
  define(module, "call_on_cpu", calls.call_on_cpu);
  define(module, "cast_exactly", calls.cast_exactly);
  define(module, "take", calls.take);
  define(module, "unique", calls.unique);
  define(module, "insert", calls.insert);
  define(module, "reserve", calls.reserve);
  define(module, "compact", calls.compact);
  define(module, "rekeyed", calls.rekeyed);
  define(module, "build_like", calls.build_like);
  define(module, "counts", calls.counts);
  define(module, "live_rows", calls.live_rows);
  define(module, "keys_at", calls.keys_at);
  define(module, "validate", calls.validate);
  define(module, "sample_edges", calls.sample_edges);
  define(module, "pinned_empty",
         [](const std::vector<int64_t>& size, std::optional<at::ScalarType> dtype) {
           return pinned_empty(size, dtype);
         });
  define(module, "copy_bytes", &copy_bytes);
  define(module, "set_sparse_data", &set_sparse_data);
  define(module, "refresh_leaf_shape", &refresh_leaf_shape);
}

}  // namespace pinion::python
