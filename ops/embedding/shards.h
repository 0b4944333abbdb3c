// The calling rank's part of a lookup in a sharded embedding. Python does the exchanges.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ops/embedding/bags.h"
#include "ops/hash/columns.h"

namespace pinion::embedding {

// Takes a vector of ids on the CPU. Returns the distinct ones, grouped by owner and otherwise in
// order; how many each rank owns; each id's position among them, or -1; and their occurrences.
using Routed = std::tuple<Keys, std::vector<int64_t>, at::Tensor, at::Tensor>;
Routed route(const hash::Query& ids, const std::string& kind, int64_t ranks);

// Throws as a lookup of ids with this shape would. Returns the number of bags.
int64_t check_bags(const BagInput& input, const std::vector<int64_t>& shape,
                   const at::Tensor& weight);

// A row of `received` for each of the picks, or for each bag of them. The gradient is dense.
at::Tensor pool_received(const at::Tensor& received, const at::Tensor& picks,
                         const std::optional<BagInput>& input);

}  // namespace pinion::embedding
