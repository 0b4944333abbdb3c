// Contiguous int64 vectors on the CPU, as tensors and as spans.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <span>

namespace pinion::embedding {

inline std::span<int64_t> span_of(const at::Tensor& vector) {
  return {vector.mutable_data_ptr<int64_t>(), static_cast<size_t>(vector.numel())};
}

inline at::Tensor tensor_of(std::span<const int64_t> numbers) {
  at::Tensor vector = at::empty({std::ssize(numbers)}, at::kLong);
  std::ranges::copy(numbers, span_of(vector).begin());
  return vector;
}

}  // namespace pinion::embedding
