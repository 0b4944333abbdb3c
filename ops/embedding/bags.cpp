#include "ops/embedding/bags.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/searchsorted.h>

#include <algorithm>
#include <span>

namespace pinion::embedding {
namespace {

at::Tensor offsets_with_end(const BagInput& input, c10::SymIntArrayRef id_shape) {
  if (!input.offsets) {
    TORCH_CHECK_VALUE(
        id_shape.size() == 2, "ids of shape ", id_shape,
        " are not bags. Give a vector of ids with offsets, a matrix, or a list of lists");
    return at::arange(id_shape[0] + 1, at::kLong).mul(id_shape[1]);
  }
  const at::Tensor& given = *input.offsets;
  TORCH_CHECK_VALUE(id_shape.size() == 1, "with offsets, the ids must be a vector, not of shape ",
                    id_shape);
  TORCH_CHECK_TYPE(c10::isIntegralType(given.scalar_type(), false),
                   "offsets must be integers, not ", given.scalar_type());
  TORCH_CHECK_VALUE(given.dim() == 1, "offsets must be a vector, not of shape ", given.sym_sizes());
  const at::Tensor offsets = given.to(at::kLong);
  // Always a copy, as the caller may reuse its offsets before the backward pass.
  return input.include_last_offset ? offsets.clone(at::MemoryFormat::Contiguous)
                                   : at::cat({offsets, offsets.new_full({1}, id_shape[0])});
}

}  // namespace

Bags make_bags(const BagInput& input, c10::SymIntArrayRef id_shape, const at::Tensor& weight) {
  Bags bags{.offsets = offsets_with_end(input, id_shape), .mean = input.mean};
  if (input.weights) {
    const at::Tensor& weights = *input.weights;
    TORCH_CHECK_NOT_IMPLEMENTED(!input.mean,
                                "per_sample_weights need mode='sum', as in nn.EmbeddingBag");
    TORCH_CHECK_VALUE(weights.sym_sizes() == id_shape,
                      "per_sample_weights must have the ids' shape ", id_shape, ", not ",
                      weights.sym_sizes());
    TORCH_CHECK_TYPE(!weights.is_complex(), "per_sample_weights must be real numbers");
    bags.weights =
        weights.to(weight.device(), real_dtype(weight.scalar_type()), false, true).reshape(-1);
  }
  return bags;
}

void check_offsets(const Bags& bags, int64_t positions) {
  const at::Tensor on_host = bags.offsets.cpu();
  const std::span offsets(on_host.const_data_ptr<int64_t>(), on_host.numel());
  TORCH_CHECK_VALUE(!offsets.empty() && offsets.front() == 0, "offsets must start with 0");
  const auto wrong = std::ranges::adjacent_find(offsets, std::greater());
  TORCH_CHECK_VALUE(wrong == offsets.end(), "offsets must not decrease or pass the number of ids, ",
                    positions, ", but ", wrong[0], " is followed by ", wrong[1]);
  TORCH_CHECK_VALUE(offsets.back() == positions,
                    "with include_last_offset, the last offset must be "
                    "the number of ids, ",
                    positions, ", not ", offsets.back());
}

at::Tensor bag_of_each(const at::Tensor& rows, const at::Tensor& offsets) {
  const at::Tensor positions = at::arange(rows.sym_numel(), rows.options());
  return at::searchsorted(offsets.to(rows.device()), positions, false, true).sub(1);
}

}  // namespace pinion::embedding
