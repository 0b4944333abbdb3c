// The parts of torch_pinion._C, and what they share. The build generates _C.pyi from them.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace pinion::python {

using py::literals::operator""_a;
using MaybeTensor = std::optional<at::Tensor>;

// Wraps a function or method that may block. It releases the GIL, and raises and warns as PyTorch's
// own functions do.
template <class Function>
auto blocking(Function function) {
  return torch::wrap_pybind_function_no_gil(std::move(function));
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
void bind_builtin_types(py::module_& module);
void bind_device(py::module_& module);
void bind_embeddings(py::module_& module);
void bind_graphs(py::module_& module);
void bind_memory(py::module_& module);
void bind_objects(py::module_& module);
void bind_races(py::module_& module);
void bind_tables(py::module_& module);

}  // namespace pinion::python
