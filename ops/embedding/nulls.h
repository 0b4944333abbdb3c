// What an embedding takes for a null, besides those of the ids' container.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/hash/columns.h"

namespace pinion::embedding {

// The mask of the column's nulls, its NaNs, and its elements that equal the one id in `padding`.
// Undefined if it can have none.
at::Tensor nulls_of(const hash::Column& ids, const std::optional<hash::Column>& padding);

}  // namespace pinion::embedding
