// The parts of torch_pinion._C, and what they share. The build generates _C.pyi from them.
#pragma once

#include <ATen/detail/FunctionTraits.h>
#include <c10/util/FunctionRef.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace pinion::python {

using py::literals::operator""_a;
using MaybeTensor = std::optional<at::Tensor>;

// Lets a graph's capture refuse a call whose kernels pass by the dispatcher.
void announce_own_call();

// Releases the GIL for the call, and raises and warns as PyTorch's own functions do. It is not a
// template, as PyTorch's handlers would take long to compile for each function.
void run_blocking(c10::function_ref<void()> call);

template <class Function, class Result, class... Args>
auto blocking(Function function, std::tuple<Args...>* /*types*/) {
  return [function](Args... args) {
    if constexpr (std::is_void_v<Result>) {
      run_blocking([&] { std::invoke(function, std::forward<Args>(args)...); });
    } else {
      std::optional<Result> result;
      run_blocking([&] { result.emplace(std::invoke(function, std::forward<Args>(args)...)); });
      return *std::move(result);  // NOLINT(bugprone-unchecked-optional-access)
    }
  };
}

// Wraps a function or method that may block in run_blocking().
template <class Function>
auto blocking(Function function) {
  using Traits = invoke_traits<Function>;
  return blocking<Function, typename Traits::result_type>(function,
                                                          static_cast<Traits::ArgsTuple*>(nullptr));
}

// Pickles an object as a call of its class with the values of these attributes.
inline auto reduce_by(const std::vector<const char*>& attributes) {
  return [attributes](const py::object& self) {
    py::list values;
    for (const char* name : attributes) {
      values.append(self.attr(name));
    }
    return py::make_tuple(py::type::of(self), py::tuple(values));
  };
}

template <class Struct, class Type>
struct Field {
  const char* name;
  Type Struct::* member;
};

template <class Struct, class Type>
Field<Struct, Type> field(const char* name, Type Struct::* member) {
  return {name, member};
}

// Binds a struct that C++ returns, with a read-only attribute for each field.
template <class Struct, class... Types>
py::class_<Struct> bind_result(py::module_& module, const char* name,
                               Field<Struct, Types>... fields) {
  py::class_<Struct> bound(module, name);
  (bound.def_readonly(fields.name, fields.member), ...);
  return bound;
}

// Binds a struct that Python makes, with a constructor that takes each field by name.
template <class Struct, class... Types>
py::class_<Struct> bind_argument(py::module_& module, const char* name,
                                 Field<Struct, Types>... fields) {
  py::class_<Struct> bound(module, name);
  bound.def(py::init([fields...](Types... values) {
              Struct made{};
              ((made.*fields.member = std::move(values)), ...);
              return made;
            }),
            py::arg(fields.name)...);
  return bound;
}

// Binds a struct that crosses in both directions, and that can be pickled.
template <class Struct, class... Types>
void bind_record(py::module_& module, const char* name, Field<Struct, Types>... fields) {
  py::class_<Struct> bound = bind_argument(module, name, fields...);
  (bound.def_readonly(fields.name, fields.member), ...);
  bound.def("__reduce__", reduce_by({fields.name...}));
}

// The type of one element of a column, as in torch_pinion/_keys/objects.py.
enum class Tag : uint8_t {
  kNull,
  kInt,
  kUnsigned,
  kFloat,
  kTimestamp,
  kDuration,
  kStr,
  kBytes,
  kUuid,
  kOther
};

void bind_arrow(py::module_& module);
void bind_device(py::module_& module);
void bind_embeddings(py::module_& module);
void bind_graphs(py::module_& module);
void bind_memory(py::module_& module);
void bind_objects(py::module_& module);
void bind_races(py::module_& module);
void bind_serving(py::module_& module);
void bind_stand_in(py::module_& module);
void bind_tables(py::module_& module);

}  // namespace pinion::python
