#include "ops/embedding/bags.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/searchsorted.h>

#include <algorithm>
#include <span>

#include "ops/embedding/vectors.h"

namespace pinion::embedding {
namespace {

at::Tensor flat_weights(const BagInput& input, const at::Tensor& weight) {
  return input.weights ? input.weights->to(real_dtype(weight.scalar_type())).reshape(-1)
                       : at::Tensor();
}

void check_offsets(std::span<const int64_t> offsets, int64_t positions) {
  TORCH_CHECK_VALUE(offsets.front() == 0, "offsets must start with 0");
  const auto wrong = std::ranges::adjacent_find(offsets, std::greater());
  TORCH_CHECK_VALUE(wrong == offsets.end(), "offsets must not decrease or pass the number of ids, ",
                    positions, ", but ", wrong[0], " is followed by ", wrong[1]);
  TORCH_CHECK_VALUE(offsets.back() == positions,
                    "with include_last_offset, the last offset must be the number of ids, ",
                    positions, ", not ", offsets.back());
}

}  // namespace

c10::SymInt count_bags(const BagInput& input, c10::SymIntArrayRef id_shape) {
  if (input.weights) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input.mean,
                                "per_sample_weights need mode='sum', as in nn.EmbeddingBag");
    TORCH_CHECK_VALUE(input.weights->sym_sizes() == id_shape,
                      "per_sample_weights must have the ids' shape ", id_shape, ", not ",
                      input.weights->sym_sizes());
    TORCH_CHECK_TYPE(!input.weights->is_complex(), "per_sample_weights must be real numbers");
  }
  if (!input.offsets) {
    TORCH_CHECK_VALUE(
        id_shape.size() == 2, "ids of shape ", id_shape,
        " are not bags. Give a vector of ids with offsets, a matrix, or a list of lists");
    return id_shape[0];
  }
  const at::Tensor& given = *input.offsets;
  TORCH_CHECK_VALUE(id_shape.size() == 1, "with offsets, the ids must be a vector, not of shape ",
                    id_shape);
  TORCH_CHECK_TYPE(c10::isIntegralType(given.scalar_type(), false),
                   "offsets must be integers, not ", given.scalar_type());
  TORCH_CHECK_VALUE(given.dim() == 1, "offsets must be a vector, not of shape ", given.sym_sizes());
  const c10::SymInt count = given.sym_size(0) - (input.include_last_offset ? 1 : 0);
  TORCH_CHECK_VALUE(count.maybe_as_int() != -1, "offsets must start with 0");
  return count;
}

Bags traced_bags(const BagInput& input, c10::SymIntArrayRef id_shape, const at::Tensor& weight) {
  const c10::SymInt count = count_bags(input, id_shape);
  const at::Tensor weights = flat_weights(input, weight);
  Bags bags{.weights = input.weights
                           ? weights.to(weight.device(), weights.scalar_type(), false, true)
                           : weights,
            .mean = input.mean};
  if (!input.offsets) {
    bags.offsets = at::arange(count + 1, at::kLong).mul(id_shape[1]);
    return bags;
  }
  const at::Tensor offsets = input.offsets->to(at::kLong);
  bags.offsets = input.include_last_offset ? offsets.clone(at::MemoryFormat::Contiguous)
                                           : at::cat({offsets, offsets.new_full({1}, id_shape[0])});
  return bags;
}

Bags checked_bags(const BagInput& input, at::IntArrayRef id_shape, const at::Tensor& weight) {
  const int64_t count = count_bags(input, c10::fromIntArrayRefSlow(id_shape)).expect_int();
  Bags bags{.offsets = empty_vector(count + 1), .mean = input.mean};
  const std::span offsets = span_of(bags.offsets);
  if (input.offsets) {
    const bool is_plain = input.offsets->is_cpu() && input.offsets->scalar_type() == at::kLong;
    const at::Tensor own =
        (is_plain ? *input.offsets : input.offsets->cpu().to(at::kLong)).contiguous();
    const std::span given(own.const_data_ptr<int64_t>(), own.numel());
    offsets.back() = id_shape[0];
    std::ranges::transform(
        given, offsets.begin(),
        [first = input.is_window ? given[0] : 0](uint64_t offset) { return offset - first; });
    check_offsets(offsets, id_shape[0]);
  } else {
    std::ranges::generate(offsets, [&, bag = int64_t{0}]() mutable { return bag++ * id_shape[1]; });
  }
  if (input.weights) {
    bags.weights = flat_weights(input, weight);
    bags.weights = bags.weights.is_alias_of(*input.weights)
                       ? bags.weights.clone(at::MemoryFormat::Contiguous)
                       : bags.weights;
  }
  return bags;
}

at::Tensor bag_of_each(const at::Tensor& positions, const at::Tensor& offsets) {
  const at::Tensor numbers =
      at::arange(positions.sym_size(0), positions.options().dtype(at::kLong));
  return at::searchsorted(offsets.slice(0, 1, -1).to(positions.device()), numbers, false, true);
}

}  // namespace pinion::embedding
