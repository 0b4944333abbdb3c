// The arguments of nn.EmbeddingBag, checked and in the kernels' form.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/kernels.h"

namespace pinion::embedding {

struct BagInput {
  std::optional<at::Tensor> offsets;  // without them, each row of a matrix of ids is a bag
  bool include_last_offset;
  std::optional<at::Tensor> weights;
  bool mean;
  // Whether the offsets are a part of longer ones, so that the first of them stands for 0.
  bool is_window = false;
};

// Checks only shapes and dtypes, as a compiler can. Returns the number of bags.
c10::SymInt count_bags(const BagInput& input, c10::SymIntArrayRef id_shape);

// By operators that a compiler can trace. The weights keep their gradient.
Bags traced_bags(const BagInput& input, c10::SymIntArrayRef id_shape, const at::Tensor& weight);

// Copies, as the caller may reuse its tensors before the backward pass. The offsets are on the CPU,
// and the weights stay where they are. Throws c10::ValueError unless the offsets cut all of the
// positions into bags.
PINION_INTERNAL Bags checked_bags(const BagInput& input, at::IntArrayRef id_shape,
                                  const at::Tensor& weight);

// The bag of each position along the first dimension, by operators that a compiler can trace. A
// position outside all bags gets the nearest.
at::Tensor bag_of_each(const at::Tensor& positions, const at::Tensor& offsets);

}  // namespace pinion::embedding
