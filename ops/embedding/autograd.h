// The one autograd node of all lookups: an embedding's, eager or compiled, and a HashTensor's.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "ops/embedding/bags.h"
#include "ops/embedding/history.h"

namespace pinion::embedding {

class Table;

// Where a lookup's result, or some of its columns, came from.
struct Source {
  at::Tensor values;
  at::Tensor rows{};  // -1 for a miss; undefined if the result is all rows in order
  Bags bags{};
  bool sparse = false;
  // With a table, each row's gradient goes to where its id is by then, and is dropped if the id has
  // left.
  std::weak_ptr<Table> table{};
  std::optional<Moment> moment{};  // of that table. Without one, a dense gradient uses no kernels
  // In place of those two, as a compiled graph has them.
  at::Tensor handle{};
  at::Tensor traced_moment{};
  bool may_defer = false;           // whether the values are that table's own weight
  std::optional<int64_t> column{};  // the first, if the result has other columns too
  // For a shard, whose result only Pinion sees.
  bool is_block = false;  // whether all its rows follow one another there, in a result of one row
};

// A Moment as a tensor, which a compiled graph can carry.
inline constexpr int64_t kMomentSize = 3;
at::Tensor tensor_of(const Moment& moment);
Moment moment_in(const at::Tensor& tensor);

bool needs_gradient(const at::Tensor& tensor);

// Gives a gradient to a result that was computed below autograd.
at::Tensor with_gradient(at::Tensor result, std::vector<Source> sources);

// The sum of each bag of a matrix that has a row for each position, by PyTorch's operators.
at::Tensor weighted_sums(const at::Tensor& found, const Bags& bags);

}  // namespace pinion::embedding
