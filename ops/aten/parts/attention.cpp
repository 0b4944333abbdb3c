// Attention as matrix products. As in a fused kernel, the backward pass computes the weights again.
#include <ATen/ops/arange.h>

#include <cmath>
#include <limits>

#include "ops/aten/parts/rules.h"

namespace pinion::rules {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

struct Attention {
  // `inputs` is the query, the key and the value, and `options` the arguments from `dropout_p` on.
  Attention(Values inputs, Values options)
      : key(widened(inputs[1].toTensor())),
        value(widened(inputs[2].toTensor())),
        scale(options[3].toOptional<double>().value_or(1 / std::sqrt(key.size(3)))),
        query(grouped(inputs[0].toTensor()).mul(scale)),
        weights(query.matmul(key.mT())) {
    const at::Tensor& given = inputs[0].toTensor();
    const at::Tensor by_head = weights.view({given.size(0), given.size(1), given.size(2), -1});
    if (const at::Tensor mask = tensor_in(options[2]); mask.defined()) {
      by_head.add_(mask);
    }
    if (options[1].toBool()) {
      const auto places = [&](int64_t count) {
        return at::arange(count, key.options().dtype(at::kLong));
      };
      by_head.masked_fill_(places(key.size(2)).sub(places(given.size(2)).unsqueeze(1)).gt(0),
                           kMasked);
    }
    // As on the CPU, a row that is wholly masked gives zeros.
    const at::Tensor largest = weights.amax(3, /*keepdim=*/true);
    const at::Tensor is_empty = largest.eq(kMasked);
    weights.sub_(largest.masked_fill_(is_empty, 0)).exp_();
    const at::Tensor sums = weights.sum(3, /*keepdim=*/true).masked_fill_(is_empty, 1);
    weights.div_(sums);
    log_sums = sums.log().add_(largest);
  }

  // The heads that share a key become one, with all their rows.
  [[nodiscard]] at::Tensor grouped(const at::Tensor& rows) const {
    return widened(rows).reshape({key.size(0), key.size(1), -1, rows.size(3)});
  }

  at::Tensor key;
  at::Tensor value;
  double scale;
  at::Tensor query;  // times the scale
  at::Tensor weights;
  at::Tensor log_sums;
};

}  // namespace

Results attention(Values arguments, const ResultShapes& /*shapes*/) {
  const Attention call(arguments.first(3), arguments.subspan(3));
  return {call.weights.matmul(call.value), call.log_sums};
}

// The saved output and logarithms are not used, as their rounding would keep a row's slopes from
// cancelling.
Results attention_backward(Values arguments, const ResultShapes& /*shapes*/) {
  const Attention call(arguments.subspan(1, 3), arguments.subspan(6));
  const at::Tensor gradient = call.grouped(arguments[0].toTensor());
  const at::Tensor slopes = gradient.matmul(call.value.mT());
  slopes.sub_(slopes.mul(call.weights).sum(3, /*keepdim=*/true)).mul_(call.weights);
  return {slopes.matmul(call.key).mul_(call.scale), slopes.mT().matmul(call.query),
          call.weights.mT().matmul(gradient)};
}

}  // namespace pinion::rules
