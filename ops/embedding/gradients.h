// Gradients as sorted, distinct rows and their values.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "ops/embedding/kernels.h"

namespace pinion::embedding {

struct RowGradient {
  at::Tensor rows;  // on the CPU or with the values; undefined if it has every row
  at::Tensor values;
};

// The gradient of pool(), from the matrix that is the gradient of its result. Negative rows are
// left out. `divisors` are those of a mean.
RowGradient sum_gradients(const at::Tensor& gradient, const at::Tensor& rows, int64_t row_count,
                          const Bags& bags, const at::Tensor& divisors);

// Takes a dense or sparse gradient of any layout. Throws c10::IndexError for a row out of bounds.
RowGradient rows_of_gradient(const at::Tensor& gradient);

at::Tensor as_sparse(const RowGradient& gradient, at::IntArrayRef size);
at::Tensor as_dense(const RowGradient& gradient, int64_t row_count);

}  // namespace pinion::embedding
