#pragma once

#include <ATen/core/Tensor.h>

namespace pinion {

// Asks the driver for a strided or converting copy within one device. Does nothing and returns
// false if the driver cannot do it, or if the CPU's copy_() might reject the arguments.
bool try_driver_copy(const at::Tensor& from, const at::Tensor& to);

}  // namespace pinion
