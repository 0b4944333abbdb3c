// The calling rank's part of a lookup in a sharded embedding. Python does the exchanges.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/bags.h"
#include "ops/hash/columns.h"

namespace pinion::embedding {

struct Routed {
  Keys distinct;                // grouped by owner, and otherwise in order of first occurrence
  std::vector<int64_t> counts;  // how many of them each rank owns
  at::Tensor picks;             // each id's position among them, or -1 for a null
  at::Tensor occurrences;       // of each distinct id
};

// Takes a vector of ids on the CPU.
PINION_INTERNAL Routed route(const hash::Query& ids, const std::string& kind, int64_t ranks);

// Throws as a lookup of ids with this shape would. Returns the number of bags.
PINION_INTERNAL int64_t check_bags(const BagInput& input, const std::vector<int64_t>& shape,
                                   const at::Tensor& weight);

// A row of `received` for each of the picks, or for each bag of them. The gradient is dense.
PINION_INTERNAL at::Tensor pool_received(const at::Tensor& received, const at::Tensor& picks,
                                         const std::optional<BagInput>& input);

}  // namespace pinion::embedding
