// Describes a call to the driver's kernel, and queues it on the current stream.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

#include "ops/aten/driver/overload_group.h"

namespace pinion {

// The arguments are normalised. Returns false if the kernel declines.
bool launch_kernel(const OverloadGroup& group, at::ScalarType type,
                   std::span<const c10::IValue> arguments, std::span<const at::Tensor> results);

}  // namespace pinion
