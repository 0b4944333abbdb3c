// Brings a call's arguments into the form that operator_extension.h promises a kernel.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

#include "ops/aten/driver/overload_group.h"

namespace pinion {

// The type that the kernel works in, given the first result.
at::ScalarType working_type(const OverloadGroup& group, std::span<const c10::IValue> arguments,
                            const at::Tensor& result);

// Promotes, broadcasts and wraps the arguments. Returns false for a call that a kernel could not do
// as the CPU does. Elementwise operands that the kernel can stride over are left to the caller.
bool normalise(const OverloadGroup& group, std::span<c10::IValue> arguments, at::ScalarType type,
               const at::Tensor& result);

// The result of a reduction as `keepdim` gives it, and any other result as it is.
at::Tensor with_kept_dims(const OverloadGroup& group, std::span<const c10::IValue> arguments,
                          const at::Tensor& result);

}  // namespace pinion
