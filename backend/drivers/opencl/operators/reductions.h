// The reduction kernel, as a step of other operators.
#pragma once

#include <cstdint>

#include "call.h"

namespace pinion::drivers::opencl::operators {

// reductions.cl numbers these in the same way.
enum class Fold : uint8_t { kSum, kSumOfSquares, kMax, kMin };

// Folds each dimension of `input` in which `result` has the size 1. The order is the same on every
// run.
void reduce(const Call& call, Fold fold, const PinionTensor& result, const PinionTensor& input);

}  // namespace pinion::drivers::opencl::operators
