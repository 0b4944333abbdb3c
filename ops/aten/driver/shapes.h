// The results of the operators that are not structured, as the CPU's kernels shape them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <map>
#include <span>
#include <string_view>

#include "ops/aten/boxed_tensors.h"

namespace pinion {

using Values = std::span<const c10::IValue>;
using Results = c10::SmallVector<at::Tensor, 3>;

struct ResultShape {
  at::DimVector sizes{};
  at::ScalarType type = at::ScalarType::Undefined;  // Undefined means the dtype of `out`
  at::DimVector strides{};                          // none means contiguous
  bool absent = false;                              // a gradient that is not asked for

  [[nodiscard]] at::Tensor allocate(c10::Device device) const;
};
using ResultShapes = c10::SmallVector<ResultShape, 3>;

ResultShape shape_of(const at::Tensor& tensor);

// A rule receives the arguments that all forms share. It returns no shapes for an unusual or
// invalid call, which is then left to the CPU's kernel. An operator without results gets one absent
// shape for a valid call.
using ShapeRule = std::function<ResultShapes(Values arguments)>;

// By the name of the plain form, or of the form that has the CPU's kernel. The manual lists them
// for driver authors, so none may be removed.
using ShapeRules = std::map<std::string_view, ShapeRule>;
const ShapeRules& shape_rules();

void add_layer_shapes(ShapeRules& rules);

// The rule that asks an operator's kernel for the `meta` device.
ShapeRule meta_rule(const c10::OperatorHandle& op);

}  // namespace pinion
