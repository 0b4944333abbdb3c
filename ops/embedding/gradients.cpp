#include "ops/embedding/gradients.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>

#include <algorithm>
#include <span>

#include "backend/embedding/cpu_kernels.h"
#include "backend/torch/compat.h"
#include "backend/torch/threads.h"
#include "ops/aten/rows.h"
#include "ops/hash/launch.h"
#include "ops/hash/relabel.h"
#include "ops/memory/recycled.h"

namespace pinion::embedding {
namespace {

// As in Grouping.
struct Groups {
  at::Tensor distinct;
  at::Tensor offsets;
  at::Tensor positions;
  at::Tensor bags;
};

Groups group_on_cpu(const at::Tensor& rows, int64_t row_count, const Bags& bags) {
  const int64_t count = rows.numel();
  hash::Table::check_capacity(std::max(count, row_count));
  const auto indices = [](int64_t size) { return recycled_empty({size}, at::kLong); };
  const at::Tensor bag_offsets = bags.offsets.defined() ? bags.offsets.cpu() : at::Tensor();
  const at::Tensor scratch = indices(2 * count);
  const Groups groups{.distinct = indices(count + 1),
                      .offsets = indices(count + 1),
                      .positions = bags.weights.defined() ? indices(count) : at::Tensor(),
                      .bags = indices(count)};
  const auto data = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.mutable_data_ptr<int64_t>() : nullptr;
  };
  const auto distinct = static_cast<int64_t>(cpu_group(
      {.rows = {rows.const_data_ptr<int64_t>(), static_cast<size_t>(count)},
       .row_count = static_cast<uint64_t>(row_count),
       .bag_offsets = bag_offsets.defined() ? std::span(data(bag_offsets), bag_offsets.numel())
                                            : std::span<int64_t>(),
       .scratch = static_cast<uint64_t*>(scratch.mutable_data_ptr()),
       .distinct = data(groups.distinct),
       .offsets = data(groups.offsets),
       .positions = data(groups.positions),
       .bags = data(groups.bags)},
      torch_threads()));
  const int64_t kept = data(groups.offsets)[distinct];
  return {
      .distinct = groups.distinct.narrow(0, 0, distinct),
      .offsets = groups.offsets.narrow(0, 0, distinct + 1),
      .positions = groups.positions.defined() ? groups.positions.narrow(0, 0, kept) : at::Tensor(),
      .bags = groups.bags.narrow(0, 0, kept)};
}

// Negative rows sort before the first offset, and so are in no bag.
Groups group_on_gpu(const at::Tensor& rows, const Bags& bags) {
  const int64_t count = rows.numel();
  const auto [sorted, positions] = rows.sort(std::optional(true), 0);
  const at::Tensor padded = rows.new_full({count + 2}, -1);
  padded.narrow(0, 1, count).copy_(sorted);
  const at::Tensor offsets = padded.slice(0, 1).ne(padded.slice(0, 0, -1)).nonzero().view(-1);
  if (offsets.numel() == 0) {
    return {
        .distinct = offsets, .offsets = rows.new_zeros({1}), .positions = offsets, .bags = offsets};
  }
  return {
      .distinct = sorted.index_select(0, offsets.slice(0, 0, -1)),
      .offsets = offsets,
      .positions = positions,
      .bags = bags.offsets.defined()
                  ? at::searchsorted(bags.offsets.to(rows.device()), positions, false, true).sub_(1)
                  : positions};
}

at::Tensor picked(const at::Tensor& vector, const at::Tensor& positions) {
  return vector.to(positions.device()).index_select(0, positions);
}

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

RowGradient sum_gradients(const at::Tensor& gradient, const at::Tensor& rows, int64_t row_count,
                          const Bags& bags, const at::Tensor& divisors) {
  const at::Tensor own_rows = rows.to(hash::working_device(gradient.device()));
  const Groups groups =
      own_rows.is_cpu() ? group_on_cpu(own_rows, row_count, bags) : group_on_gpu(own_rows, bags);
  Bags by_row{.offsets = groups.offsets};
  if (bags.weights.defined()) {
    by_row.weights = picked(bags.weights, groups.positions);
  } else if (bags.mean) {
    by_row.weights = picked(divisors.reciprocal(), groups.bags);
  }
  // The gradient of a sum repeats one row, or one element.
  const at::Tensor table = gradient.stride(0) == 0 && gradient.numel() > 0
                               ? gradient[0].contiguous().expand(gradient.sizes())
                           : gradient.stride(1) == 1 ? gradient
                                                     : gradient.contiguous();
  return {.rows = groups.distinct, .values = pool(table, groups.bags, by_row).out};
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
  const RowGradient sum = sum_gradients(matrix, given.rows, sparse.size(0), {}, {});
  return {.rows = sum.rows, .values = sum.values.view(gathered_shape(sparse, sum.rows))};
}

at::Tensor as_sparse(const RowGradient& gradient, at::IntArrayRef size) {
  const auto& [rows, values] = gradient;
  // A view of the rows would make autograd copy the whole gradient.
  const at::Tensor indices = values.new_empty({1, rows.numel()}, at::kLong).copy_(rows);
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
