// Shape rules for the operators that a driver may list although they are not structured.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <span>
#include <string>
#include <string_view>

namespace pinion {

using Results = c10::SmallVector<at::Tensor, 3>;

struct ResultShape {
  at::DimVector sizes;
  at::ScalarType type;               // Undefined means the dtype of `out`
  const at::Tensor* like = nullptr;  // an argument of these sizes, whose strides to follow
};
using ResultShapes = c10::SmallVector<ResultShape, 3>;

// A rule receives the arguments that all forms share. It returns no shapes for an unusual or
// invalid call, which is then left to the CPU's kernel.
using ShapeRule = ResultShapes (*)(std::span<const c10::IValue> arguments);

// Returns null if the operator, named by its plain form, has no rule.
ShapeRule shape_rule(std::string_view name);

std::string names_with_shape_rules();

}  // namespace pinion
