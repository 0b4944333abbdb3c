// A tensor seen as rows along its first dimension, for operators that pick rows by key or position.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <array>
#include <bit>
#include <cstdint>

namespace pinion {

inline int64_t row_elements(const at::Tensor& table) {
  return c10::multiply_integers(table.sizes().slice(1));
}

// There may still be gaps between the rows.
inline bool has_contiguous_rows(const at::Tensor& table) {
  return table.is_contiguous() || table[0].is_contiguous();
}

// The shape of one row of `table` for each element of `index`.
inline at::DimVector gathered_shape(const at::Tensor& table, const at::Tensor& index) {
  at::DimVector shape(index.sizes());
  shape.append(table.sizes().begin() + 1, table.sizes().end());
  return shape;
}

// Views the tensor in a dtype that all kernels support. Many lack unsigned and float8 dtypes.
inline at::Tensor as_bits(const at::Tensor& tensor) {
  constexpr std::array kBySize{at::kChar, at::kShort, at::kInt, at::kLong, at::kComplexDouble};
  return tensor.view(kBySize.at(std::countr_zero(tensor.itemsize())));
}

}  // namespace pinion
