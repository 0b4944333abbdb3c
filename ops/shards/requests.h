// The owner's side of the input distribution: what all ranks have asked of this one.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "ops/shards/inputs.h"
#include "ops/shards/messages.h"

namespace pinion::shards {

// A table's ids are in order of feature, and then of rank. So are its results.
struct TableRequest {
  hash::Column ids;
  // If some rank asks for partial sums. Then each id of the others is a bag.
  std::optional<embedding::BagInput> bags;
  embedding::Occurrences occurrences;
};

struct Requests {
  // Throws c10::TypeError if a table's ids are of several categories.
  Requests(const Inputs& inputs, const at::Tensor& messages, const std::vector<int64_t>& sizes);

  std::vector<Part> parts;       // by feature, and then by rank
  std::vector<size_t> features;  // in order of their tables
  std::vector<TableRequest> tables;
};

}  // namespace pinion::shards
