// Describes a call to the driver's kernel, and queues it on the current stream.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

#include "ops/aten/driver/overload_group.h"

namespace pinion {

// The arguments are normalised, and a result that is not asked for is undefined. `generator` is
// defined for a random operator. Returns false if the kernel declines.
bool launch_kernel(const OverloadGroup& group, c10::Device device, at::ScalarType type,
                   Values arguments, std::span<const at::Tensor> results,
                   const at::Generator& generator);

}  // namespace pinion
