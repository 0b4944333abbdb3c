// The fused Adam steps, and GradScaler's operators.
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <array>
#include <cmath>
#include <vector>

#include "ops/aten/parts/parts.h"
#include "ops/aten/parts/rules.h"

namespace pinion::rules {
namespace {

// Calls update(i, tensors) with the i-th tensor of each list, widened, and keeps what it writes.
// It is first tried on copies of one element, so that a missing part is found before any change.
template <class Update>
void update_each(Values lists, const Update& update) {
  const auto run = [&](size_t i, bool rehearses) {
    Results tensors;
    Results wide;
    for (const c10::IValue& list : lists) {
      const at::Tensor& given = list.toListRef()[i].toTensor();
      wide.push_back(widened(tensors.emplace_back(rehearses ? given.new_zeros({1}) : given)));
    }
    update(i, wide, rehearses);
    for (size_t k = 0; k < tensors.size(); ++k) {
      if (!wide[k].is_same(tensors[k])) {
        tensors[k].copy_(wide[k]);
      }
    }
  };
  run(0, true);
  commit_parts();
  for (size_t i = 0; i < lists[0].toListRef().size(); ++i) {
    if (lists[0].toListRef()[i].toTensor().numel() > 0) {
      run(i, false);
    }
  }
}

double number_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().item<double>() : value.toDouble();
}

// The host reads the step counts, as the bias corrections need more digits than a float has.
Results adam_step(Values arguments, bool decoupled) {
  if (tensor_in(arguments[14]).defined() && number_in(arguments[14]) == 1) {
    return Results(1);
  }
  std::vector<at::Tensor> counts;
  for (const c10::IValue& count : arguments[5].toListRef()) {
    counts.push_back(count.toTensor().flatten());
  }
  const at::Tensor steps = at::cat(counts).cpu().to(at::kDouble);
  const double lr = number_in(arguments[6]);
  const double beta1 = arguments[7].toDouble();
  const double beta2 = arguments[8].toDouble();
  const double decay = arguments[9].toDouble();
  const bool amsgrad = arguments[11].toBool();
  const at::Tensor scale = tensor_in(arguments[13]);
  update_each(arguments.first(amsgrad ? 5 : 4), [&](size_t i, const Results& of,
                                                    bool /*rehearses*/) {
    const at::Tensor& parameter = of[0];
    at::Tensor gradient = scale.defined() ? of[1].div_(scale.squeeze()) : of[1];
    gradient = arguments[12].toBool() ? gradient.neg() : gradient;
    if (decay != 0 && decoupled) {
      parameter.mul_(1 - (lr * decay));
    } else if (decay != 0) {
      gradient = gradient.add(parameter, decay);
    }
    of[2].lerp_(gradient, 1 - beta1);
    of[3].mul_(beta2).addcmul_(gradient, gradient, 1 - beta2);
    const at::Tensor& squares = amsgrad ? of[4].copy_(of[4].maximum(of[3])) : of[3];
    const double step = steps.const_data_ptr<double>()[i];
    const at::Tensor divisor =
        squares.sqrt().div_(std::sqrt(1 - std::pow(beta2, step))).add_(arguments[10].toDouble());
    parameter.addcdiv_(of[2], divisor, -lr / (1 - std::pow(beta1, step)));
  });
  return Results(1);
}

}  // namespace

Results adam(Values arguments, const ResultShapes& /*shapes*/) {
  return adam_step(arguments, /*decoupled=*/false);
}

Results adamw(Values arguments, const ResultShapes& /*shapes*/) {
  return adam_step(arguments, /*decoupled=*/true);
}

// Zero times a gradient sums to zero if all of it is finite, and else to NaN.
Results unscale(Values arguments, const ResultShapes& /*shapes*/) {
  const at::Tensor& found = arguments[1].toTensor();
  update_each(arguments.first(1), [&](size_t /*i*/, const Results& of, bool rehearses) {
    (rehearses ? found.clone() : found).masked_fill_(of[0].mul(0).sum().ne(0), 1);
    of[0].mul_(arguments[2].toTensor().squeeze());
  });
  return Results(1);
}

Results update_scale(Values arguments, const ResultShapes& /*shapes*/) {
  const at::Tensor& scale = arguments[0].toTensor();
  const at::Tensor& tracker = arguments[1].toTensor();
  const at::Tensor& found = arguments[2].toTensor();
  if (scale.numel() != 1 || tracker.numel() != 1 || found.numel() != 1 ||
      scale.scalar_type() != at::kFloat || tracker.scalar_type() != at::kInt) {
    return {};
  }
  const at::Tensor overflowed = found.squeeze().ne(0);
  const at::Tensor successes = tracker.squeeze().to(at::kLong).add(1);
  const at::Tensor is_due = successes.eq(arguments[5].toInt());
  const at::Tensor grown = scale.mul(arguments[3].toDouble());
  const at::Tensor next = at::where(overflowed, scale.mul(arguments[4].toDouble()),
                                    at::where(is_due.mul(grown.mul(0).eq(0)), grown, scale));
  const at::Tensor count = successes.masked_fill(overflowed.add(is_due), 0).to(at::kInt);
  commit_parts();
  tracker.copy_(count);
  return {scale.copy_(next)};
}

}  // namespace pinion::rules
