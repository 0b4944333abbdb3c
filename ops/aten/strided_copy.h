#pragma once

#include <ATen/core/Tensor.h>

namespace pinion {

// Has the driver do a strided or converting copy within one device. Returns false, having done
// nothing, if it cannot, or if the copy may be one that the CPU would refuse.
bool try_driver_copy(const at::Tensor& from, const at::Tensor& to);

}  // namespace pinion
