// Binds the functions of calls.h, and a few on tensors that need nothing from the library.
#include <pinion/pinning.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <vector>

#include "backend/drivers/common/background_copy.h"
#include "backend/torch/compat_autograd.h"
#include "backend/torch/compat_sparse.h"
#include "python_ext/bindings.h"
#include "python_ext/calls.h"
#include "python_ext/casters.h"

namespace pinion::python {
namespace {

using at::Tensor;

// The function releases the GIL, and raises and warns as PyTorch's own do.
template <class Function>
void define(py::module_& module, const char* name, Function function) {
  module.def(name, torch::wrap_pybind_function_no_gil(std::move(function)));
}

void set_sparse_data(const Tensor& leaf, const Tensor& data) {
  compat::set_sparse_data(leaf, data);
  compat::refresh_leaf_shape(leaf);
}

// Both are CPU tensors without gaps, and have one layout.
void copy_bytes(const Tensor& to, const Tensor& from) {
  drivers::background_copy(to.mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
}

// A thread that waits for a fork must let the forking thread run.
void wait_without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
    released.emplace();
  }
  wait();
}

}  // namespace

void bind_calls(py::module_& module) {
  python_calls().set_wait_wrapper(wait_without_gil);
  const py::class_<hash::Map, std::shared_ptr<hash::Map>> opaque(module, "Map");
  const py::class_<embedding::Core, std::shared_ptr<embedding::Core>> core(module, "Embedding");
  const py::class_<UseLock::ReadGuard, std::shared_ptr<UseLock::ReadGuard>> hold(module, "Hold");
  const py::class_<cache::Cache, std::shared_ptr<cache::Cache>> cached(module, "Cache");
  const py::class_<graph::Graph, std::shared_ptr<graph::Graph>> edges(module, "Graph");
  auto next = python_calls().addresses.begin();
  list_quick_calls([&](const char* name, auto lambda) {
    module.def(name, reinterpret_cast<decltype(+lambda)>(*next++));
  });
  list_blocking_calls([&](const char* name, auto lambda) {
    define(module, name, reinterpret_cast<decltype(+lambda)>(*next++));
  });
  define(module, "pinned_empty",
         [](const std::vector<int64_t>& size, std::optional<at::ScalarType> dtype) {
           return pinned_empty(size, dtype);
         });
  define(module, "copy_bytes", &copy_bytes);
  define(module, "set_sparse_data", &set_sparse_data);
  define(module, "refresh_leaf_shape", &compat::refresh_leaf_shape);
}

}  // namespace pinion::python
