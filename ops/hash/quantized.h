// Rows with 8 or 4 bits an element.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>

#include "backend/runtime/internal_api.h"
#include "ops/hash/lookup.h"
#include "ops/hash/values.h"

namespace pinion::hash {

// Throws c10::ValueError for a row that is not finite, and names it by describe(row). The result is
// on the values' device.
PINION_INTERNAL Values quantize(const Values& values, int64_t bits,
                                const std::function<std::string(int64_t row)>& describe);
Values quantize_to_cpu(const Values& values, int64_t bits,
                       const std::function<std::string(int64_t row)>& describe);

// Throws c10::ValueError unless the stored bytes are quantised rows of that shape.
PINION_INTERNAL void check_quantized(const Values& values);

// A stored row, on the CPU, whose every element expands to `fill`.
at::Tensor constant_row(const Values& values, float fill);

// Both write all of a contiguous `out`: every row, or the queried ones.
void expand(const Values& values, const at::Tensor& out);
void expand(const Values& values, const Lookup& lookup, float fill, const at::Tensor& out);

}  // namespace pinion::hash
