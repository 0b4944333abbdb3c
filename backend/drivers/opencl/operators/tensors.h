// Views of tensors, and how a kernel finds their elements. tensors.cl is the kernels' side.
#pragma once

#include <pinion/operator_extension.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace pinion::drivers::opencl::operators {

inline uint32_t element_bytes(PinionType type) {
  switch (type) {
    case PINION_TYPE_BOOL:
      return 1;
    case PINION_TYPE_FLOAT16:
    case PINION_TYPE_BFLOAT16:
      return 2;
    default:
      return type == PINION_TYPE_FLOAT32 ? 4 : 8;
  }
}

// The `size` slices of a dimension that begin at `start`.
inline PinionTensor narrowed(PinionTensor tensor, uint64_t dim, uint64_t start, uint64_t size) {
  const uint64_t skipped = start * tensor.strides[dim] * element_bytes(tensor.type);
  tensor.address = static_cast<char*>(tensor.address) + skipped;
  tensor.count = tensor.count / tensor.sizes[dim] * size;
  tensor.sizes[dim] = size;
  return tensor;
}

inline PinionTensor first_slice(const PinionTensor& tensor, uint64_t dim) {
  return narrowed(tensor, dim, 0, 1);
}

// Moves the dimensions `by` places inwards, behind new ones of size 1.
inline PinionTensor shifted(PinionTensor tensor, uint64_t by) {
  for (uint64_t d = PINION_MAX_RANK; d-- > 0;) {
    tensor.sizes[d] = d >= by ? tensor.sizes[d - by] : 1;
    tensor.strides[d] = d >= by ? tensor.strides[d - by] : 0;
  }
  tensor.rank += by;
  return tensor;
}

// Iterates up to four tensors over one shape, in row-major order.
struct Walk {
  using Strides = std::array<uint64_t, 4>;  // in elements, one for each tensor
  struct Dimension {
    uint64_t size = 1;
    Strides strides{};
  };

  uint64_t rank = 1;
  uint64_t count = 1;
  std::array<Dimension, PINION_MAX_RANK> dimensions{};  // the innermost is first, and is a row

  [[nodiscard]] uint64_t rows() const { return count / dimensions[0].size; }
};

// A tensor is broadcast in each dimension where its size is 1, or that is past its rank. Dimensions
// are merged where they can be, as each costs the kernel a division.
inline Walk walk_over(const PinionTensor& shape, std::array<const PinionTensor*, 4> tensors) {
  Walk walk;
  for (uint32_t d = shape.rank; d-- > 0;) {
    Walk::Dimension next{.size = shape.sizes[d]};
    std::ranges::transform(tensors, next.strides.begin(), [&](const PinionTensor* tensor) {
      return tensor != nullptr && d < tensor->rank && tensor->sizes[d] > 1 ? tensor->strides[d] : 0;
    });
    Walk::Dimension& last = walk.dimensions[walk.rank - 1];
    const auto extent = [&](uint64_t stride) { return stride * last.size; };
    if (last.size == 1) {
      last = next;
    } else if (std::ranges::equal(last.strides, next.strides, {}, extent)) {
      last.size *= next.size;
    } else if (next.size > 1) {
      walk.dimensions[walk.rank++] = next;
    }
    walk.count *= next.size;
  }
  return walk;
}

}  // namespace pinion::drivers::opencl::operators
