// Encodes times as ticks: int64 values that sort as the times do. Times are numbers, timestamps or
// durations, and compare exactly, whatever their dtype or unit.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "backend/graph/adjacency.h"
#include "backend/runtime/internal_api.h"
#include "ops/hash/columns.h"

namespace pinion::graph {

// The type of one adjacency's times: int64, float64, or a kind of time.
struct TimestampEncoding {
  // Returns the ticks of new edges. If their times need a finer type, this encoding switches to
  // that type, and the ticks in `edges` are converted.
  at::Tensor ticks_for(const hash::Column& times, Adjacency& edges, const std::string& name);

  // For each time less `window`, the largest tick that is not later, or if `strict` is earlier.
  [[nodiscard]] at::Tensor limits_for(const hash::Column& times, bool strict,
                                      const std::optional<hash::Column>& window) const;

  [[nodiscard]] at::Tensor times_of(const at::Tensor& ticks) const;

  hash::KeyType type;
};

// Throws unless the column holds one number or duration that is not negative.
PINION_INTERNAL void check_window(const hash::Column& window);

}  // namespace pinion::graph
