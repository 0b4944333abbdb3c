// The arguments of nn.EmbeddingBag, checked and in the kernels' form.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/embedding/kernels.h"

namespace pinion::embedding {

struct BagInput {
  std::optional<at::Tensor> offsets;  // without them, each row of a matrix of ids is a bag
  bool include_last_offset;
  std::optional<at::Tensor> weights;
  bool mean;
};

// Checks only shapes and dtypes, so that a compiler can trace it. The weights keep their gradient.
Bags make_bags(const BagInput& input, c10::SymIntArrayRef id_shape, const at::Tensor& weight);

// Throws c10::ValueError unless the offsets cut all of the positions into bags.
void check_offsets(const Bags& bags, int64_t positions);

// The bag of each of the rows, by operators that a compiler can trace.
at::Tensor bag_of_each(const at::Tensor& rows, const at::Tensor& offsets);

}  // namespace pinion::embedding
