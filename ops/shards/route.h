// The sender's side of the input distribution: which rank gets which ids, and how.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/shards/inputs.h"

namespace pinion::shards {

// A feature asks for the row of each distinct id, or else, if that takes fewer bytes, for the sum
// of each part of a bag that one rank owns.
class Route {
 public:
  struct Feature {
    // The place among the feature's replies, which are in order of rank, of each id or -1; or of
    // each partial sum.
    at::Tensor picks;
    at::Tensor sum_offsets;        // cuts those partial sums into bags; undefined without them
    std::vector<int64_t> results;  // of each rank
  };

  PINION_INTERNAL Route(const Inputs& inputs, int64_t rank, int64_t ranks);

  // Whether the replies will serve this call too. The route must be of a snapshot.
  [[nodiscard]] PINION_INTERNAL bool serves(const Inputs& call) const;

  int64_t rank;
  std::vector<Feature> features;
  at::Tensor requests;  // for all ranks, one after another
  std::vector<int64_t> request_bytes;
  std::vector<int64_t> reply_bytes;  // this rank's own rows do not travel

 private:
  Inputs inputs_;
};

}  // namespace pinion::shards
