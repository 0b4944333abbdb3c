// Brings a call's arguments into the form that operator_extension.h promises a kernel.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

#include "ops/aten/driver/overload_group.h"

namespace pinion {

// The type that the kernel works in, given the first result, which may be undefined.
at::ScalarType working_type(const OverloadGroup& group, Values arguments, const at::Tensor& result);

// Promotes and broadcasts the arguments, and wraps negative dims. Returns false if a kernel could
// not match the CPU's result. For a strided elementwise kernel, the caller does the broadcasting.
bool normalise(const OverloadGroup& group, std::span<c10::IValue> arguments, at::ScalarType type,
               const at::Tensor& result);

// Views a reduction's result in the shape that keepdim=True gives. Other results are unchanged.
at::Tensor with_kept_dims(const OverloadGroup& group, Values arguments, const at::Tensor& result);

}  // namespace pinion
