// The bytes that ranks exchange. Python does the exchanges, and fills in each message's status.
//
// A request has a Part for each feature, which is followed by its arrays in this order:
//   the keys; for strings, where each ends in the text
//   the text
//   as uint32, the length of each bag if the sender asks for partial sums, and else each key's
//   occurrences if the feature counts them
//   each key's weight, if those have weights
// A reply has, for each row of each feature that reports them, the number of ids found, as int32;
// and then each feature's rows. Their gradients come back in the same layout.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

#include "ops/hash/columns.h"

namespace pinion::shards {

inline constexpr int64_t kStatusBytes = 40;  // at the start of each message

struct Part {
  int64_t keys;
  int64_t text_bytes;
  int64_t results;  // the keys, or the bags
  // Of the sender's ids, even if this rank owns none of them. Empty if it has only nulls.
  std::array<char, 24> kind;
  at::ScalarType dtype;
  hash::Origin origin;
  bool has_bags;
  bool has_weights;
  bool wants_rows;
  std::array<uint8_t, 3> unused;
};

}  // namespace pinion::shards
