// The parts of torch_pinion._C.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace pinion::python {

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

void bind_arrow(pybind11::module_& module);
void bind_builtin_types(pybind11::module_& module);
void bind_calls(pybind11::module_& module);
void bind_objects(pybind11::module_& module);
void bind_races(pybind11::module_& module);

}  // namespace pinion::python
