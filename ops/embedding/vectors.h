// Contiguous int64 vectors on the CPU, as tensors and as spans.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <span>

namespace pinion::embedding {

inline std::span<int64_t> span_of(const at::Tensor& vector) {
  return {vector.mutable_data_ptr<int64_t>(), static_cast<size_t>(vector.numel())};
}

// By the sign bits, whose sum vectorises on any processor.
inline int64_t count_misses(std::span<const int64_t> rows) {
  int64_t misses = 0;
  for (const uint64_t row : rows) {
    misses += static_cast<int64_t>(row >> 63U);
  }
  return misses;
}

inline at::Tensor empty_vector(int64_t size) {
  return at::detail::empty_cpu({size}, at::kLong);  // in a third of the operator's time
}

inline at::Tensor tensor_of(std::span<const int64_t> numbers) {
  at::Tensor vector = empty_vector(std::ssize(numbers));
  std::ranges::copy(numbers, span_of(vector).begin());
  return vector;
}

}  // namespace pinion::embedding
