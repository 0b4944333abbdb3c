// Attention as matrix products. As in a fused kernel, the weights exist for only a block of the
// query's rows at a time, and the backward pass computes them again.
#include <ATen/ops/arange.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/aten/parts/rules.h"

namespace pinion::rules {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

class Attention {
 public:
  // `inputs` is the query, the key and the value, and `options` the arguments from `dropout_p` on.
  Attention(Values inputs, Values options)
      : key(widened(inputs[1].toTensor()).contiguous()),
        value(widened(inputs[2].toTensor()).contiguous()),
        scale(options[3].toOptional<double>().value_or(1 / std::sqrt(key.size(3)))),
        query_(inputs[0].toTensor()),
        mask_(tensor_in(options[2])),
        causal_(options[1].toBool()) {}

  // Moves to the next block of rows, and computes its weights.
  bool next_block() {
    const int64_t scores_in_row = query_.size(0) * query_.size(1) * key.size(2);
    first_ += count_;
    count_ = std::min(query_.size(2) - first_, std::max<int64_t>(1, kMaxTemporary / scores_in_row));
    if (count_ == 0) {
      return false;
    }
    query = rows_of(query_).mul(scale);
    weights.reset();
    weights = query.matmul(key.mT());
    if (mask_.defined()) {
      by_head(weights).add_(mask_.size(-2) > 1 ? mask_.narrow(-2, first_, count_) : mask_);
    }
    if (causal_) {
      const auto places = [&](int64_t count) {
        return at::arange(count, key.options().dtype(at::kLong));
      };
      by_head(weights).masked_fill_(places(key.size(2)).sub(places(count_).unsqueeze(1)).gt(first_),
                                    kMasked);
    }
    // As on the CPU, a row that is wholly masked gives zeros.
    const at::Tensor largest = weights.amax(3, /*keepdim=*/true);
    const at::Tensor is_empty = largest.eq(kMasked);
    weights.sub_(largest.masked_fill_(is_empty, 0)).exp_();
    const at::Tensor sums = weights.sum(3, /*keepdim=*/true).masked_fill_(is_empty, 1);
    weights.div_(sums);
    log_sums = sums.log().add_(largest);
    return true;
  }

  // The block's rows. The heads that share a key become one.
  [[nodiscard]] at::Tensor rows_of(const at::Tensor& all) const {
    return widened(all.narrow(2, first_, count_))
        .reshape({key.size(0), key.size(1), -1, all.size(3)});
  }

  void store_rows(const at::Tensor& all, const at::Tensor& rows) const {
    all.narrow(2, first_, count_).copy_(by_head(rows));
  }

  const at::Tensor key;
  const at::Tensor value;
  const double scale;
  // These are the block's.
  at::Tensor query;  // times the scale
  at::Tensor weights;
  at::Tensor log_sums;

 private:
  [[nodiscard]] at::Tensor by_head(const at::Tensor& rows) const {
    return rows.view({query_.size(0), query_.size(1), count_, -1});
  }

  at::Tensor query_;
  at::Tensor mask_;
  bool causal_;
  int64_t first_ = 0;
  int64_t count_ = 0;
};

}  // namespace

Results attention(Values arguments, const ResultShapes& shapes) {
  Attention call(arguments.first(3), arguments.subspan(3));
  Results results{shapes[0].allocate(call.key.device()), shapes[1].allocate(call.key.device())};
  while (call.next_block()) {
    call.store_rows(results[0], call.weights.matmul(call.value));
    call.store_rows(results[1].unsqueeze(3), call.log_sums);
  }
  return results;
}

// The saved output and logarithms are not used, as their rounding would keep a row's slopes from
// cancelling.
Results attention_backward(Values arguments, const ResultShapes& shapes) {
  Attention call(arguments.subspan(1, 3), arguments.subspan(6));
  Results results{shapes[0].allocate(call.key.device()), {}, {}};
  const auto add_to = [](at::Tensor& total, const at::Tensor& term) {
    total = total.defined() ? total.add_(term) : term;
  };
  while (call.next_block()) {
    const at::Tensor gradient = call.rows_of(arguments[0].toTensor());
    const at::Tensor slopes = gradient.matmul(call.value.mT());
    slopes.sub_(slopes.mul(call.weights).sum(3, /*keepdim=*/true)).mul_(call.weights);
    call.store_rows(results[0], slopes.matmul(call.key).mul_(call.scale));
    add_to(results[1], slopes.mT().matmul(call.query));
    add_to(results[2], call.weights.mT().matmul(gradient));
  }
  return results;
}

}  // namespace pinion::rules
