#include "ops/embedding/gradients.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <span>

#include "backend/embedding/cpu_kernels.h"
#include "backend/torch/compat.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/launch.h"
#include "ops/hash/relabel.h"
#include "ops/memory/packed_copies.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

// Whether the rows only increase.
bool check_rows(const at::Tensor& rows, int64_t row_count) {
  bool sorted = true;
  bool in_bounds = true;
  if (rows.is_cpu()) {
    int64_t previous = -1;
    for (const int64_t row : std::span(rows.const_data_ptr<int64_t>(), rows.numel())) {
      sorted &= std::exchange(previous, row) < row;
      in_bounds &= row >= 0 && row < row_count;
    }
  } else if (rows.numel() > 0) {  // one download, as each is a wait for the GPU
    const at::Tensor facts = rows.new_empty({2}, at::kBool);
    facts[0].copy_(rows.slice(0, 1).gt(rows.slice(0, 0, -1)).all());
    facts[1].copy_(rows.clamp(0, row_count - 1).eq(rows).all());
    const at::Tensor known = facts.cpu();
    sorted = known.const_data_ptr<bool>()[0];
    in_bounds = known.const_data_ptr<bool>()[1] && row_count > 0;
  }
  TORCH_CHECK_INDEX(in_bounds, "a sparse gradient has a row outside its ", row_count, " rows");
  return sorted;
}

// Zeros are added where a gradient has only some elements of a row.
RowGradient whole_rows(const at::Tensor& sparse) {
  const auto [indices, values] = compat::indices_and_values(sparse);
  const at::Tensor rows = indices[0].to(hash::working_device(indices.device())).contiguous();
  if (indices.size(0) == 1) {
    return {.rows = rows, .values = values};
  }
  const auto [distinct, places] = hash::relabel(rows);
  const at::Tensor own_indices = indices.clone();
  own_indices[0].copy_(places);
  const at::DimVector shape = gathered_shape(sparse, distinct.items);
  return {.rows = distinct.items,
          .values = compat::sparse_of(own_indices, values, shape).to_dense()};
}

}  // namespace

at::Tensor with_contiguous_rows(const at::Tensor& matrix) {
  if (matrix.stride(1) == 1) {
    return matrix;
  }
  // The gradient of a sum repeats one row, or one element.
  const bool repeats = matrix.stride(0) == 0 && matrix.numel() > 0;
  return repeats ? matrix[0].contiguous().expand(matrix.sizes()) : matrix.contiguous();
}

std::vector<GroupedGradient> group_gradients(std::vector<LookupGradient> lookups) {
  std::vector<at::Tensor*> needed;
  for (auto& [of_result, rows, row_count, bags, pooled_rows] : lookups) {
    hash::Table::check_capacity(std::max(rows.numel(), row_count));
    pooled_rows = !bags.mean ? at::Tensor() : pooled_rows.defined() ? pooled_rows : rows;
    needed.insert(needed.end(), {&rows, &bags.offsets, &bags.weights, &pooled_rows});
  }
  download_together(needed);
  const auto numbers = [](const at::Tensor& vector) {
    return vector.defined() ? std::span(vector.const_data_ptr<int64_t>(), vector.numel())
                            : std::span<const int64_t>();
  };
  std::vector<Grouping> groupings;
  groupings.reserve(lookups.size());
  int64_t scratch_words = 0;
  int64_t result_words = 0;
  for (auto& [of_result, rows, row_count, bags, pooled_rows] : lookups) {
    const at::ScalarType real = real_dtype(of_result.scalar_type());
    bags.weights = bags.weights.defined() ? bags.weights.to(real).contiguous() : bags.weights;
    const Grouping& grouping = groupings.emplace_back(
        Grouping{.rows = numbers(rows),
                 .row_count = static_cast<uint64_t>(row_count),
                 .bag_offsets = numbers(bags.offsets),
                 .weights = bags.weights.defined() ? bags.weights.const_data_ptr() : nullptr,
                 .counted = numbers(pooled_rows).data(),
                 .has_doubles = real == at::kDouble});
    scratch_words += static_cast<int64_t>(grouping.scratch_size());
    result_words += (grouping.has_factors() ? 4 : 3) * (rows.numel() + 1);
  }
  const at::Tensor scratch = recycled_empty({scratch_words}, at::kLong);
  const at::Tensor results = recycled_empty({result_words}, at::kLong);
  auto* next_scratch = static_cast<uint64_t*>(scratch.mutable_data_ptr());
  int64_t* const first = results.mutable_data_ptr<int64_t>();
  for (int64_t* next = first; Grouping& grouping : groupings) {
    const auto take = [&] { return std::exchange(next, next + grouping.rows.size() + 1); };
    grouping.scratch = std::exchange(next_scratch, next_scratch + grouping.scratch_size());
    grouping.distinct = take();
    grouping.offsets = take();
    grouping.bags = take();
    grouping.factors = grouping.has_factors() ? take() : nullptr;
  }
  cpu_group(groupings, torch_threads());

  const auto vector_at = [&](const void* start, int64_t size, at::ScalarType dtype = at::kLong) {
    const auto per_word = static_cast<int64_t>(sizeof(int64_t) / c10::elementSize(dtype));
    return start == nullptr
               ? at::Tensor()
               : compat::view_of(results, dtype, {size}, {1},
                                 (static_cast<const int64_t*>(start) - first) * per_word);
  };
  std::vector<GroupedGradient> grouped;
  grouped.reserve(lookups.size());
  for (const Grouping& grouping : groupings) {
    const auto groups = static_cast<int64_t>(grouping.groups);
    const int64_t kept = grouping.offsets[groups];
    grouped.push_back({.rows = vector_at(grouping.distinct, groups),
                       .sums = {.table = with_contiguous_rows(lookups[grouped.size()].of_result),
                                .rows = vector_at(grouping.bags, kept),
                                .bags = {.offsets = vector_at(grouping.offsets, groups + 1),
                                         .weights = vector_at(
                                             grouping.factors, kept,
                                             grouping.has_doubles ? at::kDouble : at::kFloat)}}});
  }
  return grouped;
}

std::vector<RowGradient> sum_gradients(std::vector<LookupGradient> lookups) {
  std::vector<RowGradient> gradients;
  std::vector<PoolJob> jobs;
  for (auto& [rows, sums] : group_gradients(std::move(lookups))) {
    sums.out = recycled_empty({rows.numel(), sums.table.size(1)}, sums.table.options());
    gradients.push_back({rows, sums.out});
    jobs.push_back(std::move(sums));
  }
  pool(std::move(jobs));
  return gradients;
}

RowGradient rows_of_gradient(const at::Tensor& gradient) {
  if (gradient.layout() == at::kStrided) {
    return {.rows = {}, .values = gradient};
  }
  const at::Tensor sparse = gradient.is_sparse() ? gradient : gradient.to_sparse();
  if (sparse.sparse_dim() == 0) {
    return {.rows = {}, .values = sparse.to_dense()};
  }
  RowGradient given = whole_rows(sparse);
  if (check_rows(given.rows, sparse.size(0))) {
    return given;
  }
  const at::Tensor matrix = given.values.reshape({given.rows.numel(), row_elements(sparse)});
  const RowGradient sum = sum_gradients({{matrix, given.rows, sparse.size(0)}})[0];
  return {.rows = sum.rows, .values = sum.values.view(gathered_shape(sparse, sum.rows))};
}

at::Tensor as_sparse(const RowGradient& gradient, at::IntArrayRef size) {
  const auto& [rows, values] = gradient;
  // The rows are a part of a larger buffer, which the gradient should not keep.
  at::Tensor indices = compat::view_of(values.is_cpu() ? tensor_of(span_of(rows)) : rows, at::kLong,
                                       {1, rows.numel()}, {rows.numel(), 1},
                                       values.is_cpu() ? 0 : rows.storage_offset());
  upload_together({&indices}, values.device());
  at::DimVector shape(size);
  shape[0] = rows.numel();
  return compat::sparse_of(indices, size.size() == 2 ? values : values.view(shape), size, true);
}

at::Tensor as_dense(const RowGradient& gradient, int64_t row_count) {
  const auto& [rows, values] = gradient;
  if (rows.numel() == row_count) {
    return values;
  }
  at::Tensor dense = values.new_zeros({row_count, values.size(1)});
  write_rows(dense, rows, values);
  return dense;
}

}  // namespace pinion::embedding
