// Memory for results that are made anew in every training step. The C library gives large blocks
// back to the system, and the page faults of their next use cost more than the kernels do.
//
// This is not a Pool. A Pool splits its segments, so a result that the user keeps would hold all of
// a larger one: 205 MiB of kept results took 394 MiB that way, and take 220 MiB here.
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
