// A call of an embedding, or of a collection of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/bags.h"
#include "ops/embedding/table.h"

namespace pinion::embedding {

// What differs between the modules that share a table.
struct Mode {
  bool training = false;
  bool growing = false;
  bool sparse = false;
  std::optional<hash::Column> padding{};
};

// One input, and the table that it is looked up in.
struct Feature {
  Table* table;
  at::Tensor weight;  // it may be a stand-in for the table's, such as functional_call() makes
  hash::Column ids;
  std::optional<BagInput> bags{};  // without them, each id is a result
  Mode mode{};
  std::optional<std::string_view> name{};  // of its column in a collection, for errors
};

// What a shard's lookup for other ranks adds to a call.
struct ShardCall {
  std::optional<at::Tensor> occurrences;  // of each id, on the CPU; 1 by default
  // Gets the rows once all that may fail is done, and before any change. It may throw.
  std::function<void(at::Tensor rows)> agree;
};

struct Found {
  at::Tensor result;
  bool retyped;  // whether the type of some table's keys has changed
};

// Returns a row for each id, in the ids' shape, or for each bag.
PINION_INTERNAL Found look_up(Feature feature, const std::optional<ShardCall>& request = {});

// What looking each feature up in turn gives, side by side in one matrix. The weights of their bags
// get no gradient. Without offsets, each of a vector's ids is a bag.
PINION_INTERNAL Found look_up_together(std::vector<Feature> features);

// For compiled graphs: a matrix without a gradient, each id's row, and the table's moment.
std::tuple<at::Tensor, at::Tensor, Moment> evaluate(Feature feature);

}  // namespace pinion::embedding
