// A call of an embedding, or of a collection of them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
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
  std::optional<std::string> name{};  // of its column in a collection, for errors

  // In a collection, each of a vector's ids is a bag unless there are offsets.
  void drop_single_bags();
  [[nodiscard]] int64_t results() const;
  // Throws unless the two can be side by side in one result.
  void check_beside(const Feature& first) const;

  // Adds the name to the errors of `action`.
  template <class Action>
  void naming(const Action& action) const {
    try {
      action();
    } catch (c10::Error& error) {
      if (name) {
        error.add_context(c10::str("in the column '", *name, "'"));
      }
      throw;
    }
  }
};

// What a shard's lookup for all ranks adds to a call.
struct ShardCall {
  std::vector<Occurrences> occurrences;  // of each feature
  // Gets the result, and the jobs that made it with their rows on the CPU, before any table has
  // changed. It may throw.
  std::function<void(const at::Tensor& result, std::span<const PoolJob> jobs)> exchange;
};

struct Found {
  at::Tensor result;
  bool retyped;  // whether the type of some table's keys has changed
};

// Returns a row for each id, in the ids' shape, or for each bag.
PINION_INTERNAL Found look_up(Feature feature);

// What looking each feature up in turn gives, side by side in one matrix. The weights of their bags
// get no gradient. Without offsets, each of a vector's ids is a bag.
PINION_INTERNAL Found look_up_together(std::vector<Feature> features);

// Each feature has a table of its own, and any number of results. They follow one another in a
// matrix of one row.
Found look_up_for_ranks(std::vector<Feature> features, const ShardCall& call);

// For compiled graphs: a matrix without a gradient, each id's row, and the table's moment.
std::tuple<at::Tensor, at::Tensor, Moment> evaluate(Feature feature);

}  // namespace pinion::embedding
