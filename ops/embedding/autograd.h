// The one autograd node of all lookups: an embedding's, eager or compiled, and a HashTensor's.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "ops/embedding/history.h"
#include "ops/embedding/kernels.h"

namespace pinion::embedding {

struct Gathered {
  at::Tensor out;
  at::Tensor rows{};      // -1 for a miss; undefined if `out` is all rows in order
  at::Tensor divisors{};  // of a mean, if they are at hand
  at::Tensor moment{};    // of the table whose rows they are
};

// A Moment as a tensor, which a compiled graph can carry.
inline constexpr int64_t kMomentSize = 3;
at::Tensor tensor_of(const Moment& moment);
Moment moment_in(const at::Tensor& tensor);

bool needs_gradient(const at::Tensor& tensor);

// Runs `gather` below autograd, and gives its result a gradient. With the `handle` of a Table, each
// row's gradient goes to where its id is by then, and is dropped if the id has left.
Gathered with_gradient(const at::Tensor& values, const Bags& bags, bool sparse,
                       const at::Tensor& handle, const std::function<Gathered()>& gather);

// pool(), with a gradient for the weight and for the bags' weights.
at::Tensor pool_with_gradient(const at::Tensor& weight, const at::Tensor& rows, const Bags& bags,
                              bool sparse, const at::Tensor& handle = {}, const Moment& now = {});

at::Tensor alias_with_gradient(const at::Tensor& weight, const at::Tensor& handle,
                               const Moment& now);

// The sum of each bag of a matrix that has a row for each position, by PyTorch's operators.
at::Tensor weighted_sums(const at::Tensor& found, const at::Tensor& rows, const Bags& bags);

}  // namespace pinion::embedding
