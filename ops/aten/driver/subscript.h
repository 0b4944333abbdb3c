// The indices of `x[indices]`, with masks replaced by positions, and all broadcast together.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <vector>

namespace pinion {

struct Subscript {
  // Int64 tensors of one shape on x's device. Undefined for a dimension that is not indexed.
  std::vector<at::Tensor> indices;
  at::DimVector sizes;  // of x[indices]
  int64_t place = 0;    // where the indices' dimensions start in `sizes`

  // Nothing if the indices are invalid or unusual. Their values are not checked.
  static std::optional<Subscript> of(const at::Tensor& x, const c10::IValue& indices);

  // The values of `x[indices] = values`, on x's device and with `sizes`. Undefined if they are
  // invalid.
  [[nodiscard]] at::Tensor broadcast(const at::Tensor& x, const at::Tensor& values) const;
};

}  // namespace pinion
