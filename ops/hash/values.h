#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace pinion::hash {

// The rows of a table, as they are stored and as lookups give them.
struct Values {
  at::Tensor stored;  // for quantised rows a matrix of bytes, as in pinion/embedding_extension.h
  at::ScalarType dtype;
  int64_t bits = 0;  // of a quantised element, or 0
  std::vector<int64_t> row_shape{};

  static Values plain(const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.dim() >= 1, "the values need a row for each key, but are a scalar");
    return {tensor, tensor.scalar_type(), 0, tensor.sizes().slice(1).vec()};
  }

  // The shape of a lookup's result: one row for each element of the query.
  [[nodiscard]] at::DimVector shape_for(at::IntArrayRef query) const {
    at::DimVector shape(query);
    shape.append(row_shape.begin(), row_shape.end());
    return shape;
  }
};

}  // namespace pinion::hash
