// Gradients as sorted, distinct rows and their values.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "ops/embedding/kernels.h"

namespace pinion::embedding {

struct RowGradient {
  at::Tensor rows;  // on the CPU or with the values; undefined if it has every row
  at::Tensor values;
};

// What a backward pass gets for one call of pool().
struct LookupGradient {
  at::Tensor of_result;  // a matrix
  at::Tensor rows;       // negative ones are left out
  int64_t row_count;
  Bags bags{};
  at::Tensor pooled_rows{};  // the call's own rows, which a mean needs if `rows` have changed since
};

// A gradient before its sums are made.
struct GroupedGradient {
  at::Tensor rows;  // sorted and distinct, on the CPU
  PoolJob sums;     // has a bag for each, and no `out`
};

// The same values, with no gaps in a row.
at::Tensor with_contiguous_rows(const at::Tensor& matrix);

// The host sorts the rows, so these wait for a device unless the rows and the bags are on the CPU.
std::vector<GroupedGradient> group_gradients(std::vector<LookupGradient> lookups);
std::vector<RowGradient> sum_gradients(std::vector<LookupGradient> lookups);

// Takes a dense or sparse gradient of any layout. Throws c10::IndexError for a row out of bounds.
RowGradient rows_of_gradient(const at::Tensor& gradient);

// For the results of sum_gradients().
at::Tensor as_sparse(const RowGradient& gradient, at::IntArrayRef size);
at::Tensor as_dense(const RowGradient& gradient, int64_t row_count);

}  // namespace pinion::embedding
