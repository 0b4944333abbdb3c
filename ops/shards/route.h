// The sender's side of the input distribution: the requests for each rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/shards/plan.h"

namespace pinion::shards {

class Route {
 public:
  PINION_INTERNAL Route(const Inputs& inputs, int64_t rank, int64_t ranks);

  // Whether the replies will serve this call too. The route must be of a snapshot.
  [[nodiscard]] PINION_INTERNAL bool serves(const Inputs& call) const;

  int64_t rank;
  std::vector<Asked> features;
  at::Tensor requests;  // for all ranks, one after another
  std::vector<int64_t> request_bytes;
  std::vector<int64_t> reply_bytes;  // this rank's own rows do not travel

 private:
  Inputs inputs_;
};

}  // namespace pinion::shards
