// Memory for results that are made anew in every training step. The C library gives large blocks
// back to the system, and the page faults of their next use cost more than the kernels do.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "backend/runtime/internal_api.h"

namespace pinion {

// Like at::empty(). On the CPU it reuses the memory of its earlier results that have been freed.
PINION_INTERNAL at::Tensor recycled_empty(at::IntArrayRef size, const at::TensorOptions& options);

// Freed memory is kept, up to 256 MiB, only while a handle that this returned is alive.
std::shared_ptr<void> keep_recycling();

}  // namespace pinion
