// Turns times into ticks: int64 in the same order. Times are numbers, timestamps or durations, and
// compare exactly, whatever their dtype or unit.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "backend/graph/adjacency.h"
#include "ops/hash/columns.h"

namespace pinion::graph {

// The type of one adjacency's times: int64, float64, or a kind of time.
struct TimestampEncoding {
  // The ticks of new edges. If they need a finer type, this encoding and the ticks in `edges` get
  // it.
  at::Tensor ticks_for(const hash::Column& times, Adjacency& edges, const std::string& name);

  // For each time, the last tick that is not later.
  [[nodiscard]] at::Tensor limits_for(const hash::Column& times) const;

  [[nodiscard]] at::Tensor times_of(const at::Tensor& ticks) const;

  hash::KeyType type;
};

}  // namespace pinion::graph
