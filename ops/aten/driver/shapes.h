// The results of the operators that a driver may list although they are not structured.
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
  at::ScalarType type;               // Undefined leaves it to `out`
  const at::Tensor* like = nullptr;  // an argument with these sizes, whose layout it keeps
};
using ResultShapes = c10::SmallVector<ResultShape, 3>;

// Gets the arguments that all forms share. It gives nothing for an unusual call, wrong ones
// included, which is then left to the CPU's kernel.
using ShapeRule = ResultShapes (*)(std::span<const c10::IValue> arguments);

// Null unless the operator, named by its plain form, is on the list.
ShapeRule shape_rule(std::string_view name);

std::string names_with_shape_rules();

}  // namespace pinion
