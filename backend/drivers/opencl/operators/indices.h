#pragma once

#include <cstdint>

#include "call.h"

namespace pinion::drivers::opencl::operators {

// Declines the call unless each index is in [low, high), or is `exempt`. It waits for the stream.
void check_indices(const Call& call, PinionTensor indices, int64_t low, uint64_t high,
                   int64_t exempt = 0);

}  // namespace pinion::drivers::opencl::operators
