// Chooses what one feature asks of each rank: the row of each distinct id, or else, if that takes
// fewer bytes, the sum of each part of a bag that the rank owns.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "ops/shards/inputs.h"

namespace pinion::shards {

// How the replies, which are in order of rank, make up the feature's result.
struct Asked {
  at::Tensor picks{};              // the place among them of each id or -1; or of each partial sum
  at::Tensor sum_offsets{};        // cuts those partial sums into bags; undefined without them
  std::vector<int64_t> results{};  // of each rank
};

// The feature's share of the requests. Each of its arrays is grouped by rank.
struct Outgoing {
  Keys keys;
  at::Tensor order{};             // positions in `keys` and `weights`
  std::vector<int64_t> starts{};  // of each rank in `order`, and the end
  at::Tensor weights{};
  std::vector<uint32_t> occurrences{};
  std::vector<uint32_t> lengths{};  // of the partial sums
};

struct Plan {
  Outgoing out;
  Asked asked{};
};

Plan plan(const Input& input, int64_t row_bytes, int64_t ranks);

}  // namespace pinion::shards
