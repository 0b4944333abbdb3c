// The arguments of a boxed call, as Python's operators take them.
#pragma once

#include <torch/csrc/jit/python/pybind_utils.h>

#include <span>
#include <utility>

namespace pinion::python {

// A tensor that stands for a Python number becomes that number again.
inline py::object to_python(const c10::Argument& argument, const c10::IValue& value) {
  c10::TypePtr type = argument.real_type();
  type = type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
  switch (value.isInt() ? type->kind() : c10::TypeKind::AnyType) {
    case c10::TypeKind::ScalarTypeType:
      return py::cast(value.toScalarType());
    case c10::TypeKind::MemoryFormatType:
      return py::cast(value.toMemoryFormat());
    default:
      return torch::jit::toPyObject(value);
  }
}

inline std::pair<py::list, py::dict> to_python(const c10::FunctionSchema& schema,
                                               std::span<const c10::IValue> values) {
  py::list args;
  py::dict kwargs;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (argument.kwarg_only()) {
      kwargs[argument.name().c_str()] = to_python(argument, values[i]);
    } else {
      args.append(to_python(argument, values[i]));
    }
  }
  return {args, kwargs};
}

}  // namespace pinion::python
