// Encodes times as ticks: int64 values that sort as the times do. Times are numbers, timestamps or
// durations, and compare exactly, whatever their dtype or unit.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "backend/graph/adjacency.h"
#include "ops/hash/columns.h"

namespace pinion::graph {

// The type of one adjacency's times: int64, float64, or a kind of time.
struct TimestampEncoding {
  // Returns the ticks of new edges. If their times need a finer type, this encoding switches to
  // that type, and the ticks in `edges` are converted.
  at::Tensor ticks_for(const hash::Column& times, Adjacency& edges, const std::string& name);

  // For each time, the largest tick that is not later than that time.
  [[nodiscard]] at::Tensor limits_for(const hash::Column& times) const;

  [[nodiscard]] at::Tensor times_of(const at::Tensor& ticks) const;

  hash::KeyType type;
};

}  // namespace pinion::graph
