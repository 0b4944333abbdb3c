// Softmax, its logarithm and their gradients, as reductions and elementwise steps.
#include <algorithm>

#include "elementwise.h"
#include "reductions.h"
#include "tensors.h"

namespace pinion::drivers::opencl::operators {
namespace {

PinionTensor folded_along(const Call& call, Fold fold, const PinionTensor& input, int64_t dim) {
  const PinionTensor result = call.temporary(input.type, first_slice(input, dim));
  reduce(call, fold, result, input);
  return result;
}

template <bool kLog>
void softmax(const Call& call) {
  if (call[2].integer != 0) {
    decline("the CPU refuses half_to_float");
  }
  const PinionTensor result = call.result();
  const PinionTensor largest = folded_along(call, Fold::kMax, call.tensor(0), call[1].integer);
  compute(call, "exp_of_difference", result, call[0], largest);
  const PinionTensor sums = folded_along(call, Fold::kSum, result, call[1].integer);
  if (kLog) {
    compute(call, "log_softmax", result, call[0], largest, sums);
  } else {
    compute(call, "aten::div.Tensor", result, result, sums);
  }
}

template <bool kLog>
void softmax_backward(const Call& call) {
  const PinionTensor result = call.result();
  if (result.type != PINION_TYPE_FLOAT32 ||
      !std::ranges::equal(result.sizes, call.tensor(1).sizes)) {
    decline("the gradient must have the output's type and sizes");
  }
  if (kLog) {
    const PinionTensor sums = folded_along(call, Fold::kSum, call.tensor(0), call[2].integer);
    compute(call, "log_softmax_gradient", result, call[0], call[1], sums);
  } else {
    compute(call, "aten::mul.Tensor", result, call[0], call[1]);
    const PinionTensor sums = folded_along(call, Fold::kSum, result, call[2].integer);
    compute(call, "softmax_gradient", result, call[0], call[1], sums);
  }
}

}  // namespace

void add_softmax(Operators& operators) {
  operators.push_back(entry<softmax<false>>("aten::_softmax", kFloat));
  operators.push_back(entry<softmax<true>>("aten::_log_softmax", kFloat));
  operators.push_back(entry<softmax_backward<false>>("aten::_softmax_backward_data", kFloat));
  operators.push_back(entry<softmax_backward<true>>("aten::_log_softmax_backward_data", kFloat));
}

}  // namespace pinion::drivers::opencl::operators
