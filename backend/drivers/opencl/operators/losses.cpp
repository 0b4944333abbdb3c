// The losses. The gradient of mse_loss is elementwise, and is in formulas.h.
#include "../lanes.h"
#include "elementwise.h"
#include "indices.h"
#include "programs.h"
#include "reductions.h"

namespace pinion::drivers::opencl::operators {
namespace {

// ATen's values of `reduction`. The third value, 2, is the sum.
constexpr int64_t kUnreduced = 0;
constexpr int64_t kMean = 1;

void mse_loss(const Call& call) {
  const PinionTensor result = call.result();
  if (call[2].integer == kUnreduced) {
    compute(call, "squared_difference", result, call[0], call[1]);
    return;
  }
  const PinionTensor squares = call.temporary(result.type, call.tensor(0));
  compute(call, "squared_difference", squares, call[0], call[1]);
  reduce(call, Fold::kSum, result, squares);
  if (call[2].integer == kMean) {
    compute(call, "aten::div.Tensor", result, result, squares.count);
  }
}

// The arguments that nll_loss and its gradient share, from `self` on. The tensors are contiguous.
struct Likelihood {
  Likelihood(const Call& call, size_t first)
      : scores(call.tensor(first)),
        target(call.tensor(first + 1)),
        weight(call[first + 2].kind == PINION_VALUE_TENSOR ? call[first + 2].tensor->address
                                                           : nullptr),
        // The loss of a lone sample is always reduced.
        per_sample(call[first + 3].integer == kUnreduced && scores.rank == 2),
        averaged(call[first + 3].integer == kMean),
        ignored(call[first + 4].integer),
        classes(scores.sizes[scores.rank - 1]) {
    if (target.count * classes != scores.count) {
      decline("there must be one target for each sample");
    }
    check_indices(call, target, 0, classes, ignored);
  }

  PinionTensor scores;
  PinionTensor target;
  const void* weight;
  bool per_sample;
  bool averaged;
  int64_t ignored;
  uint64_t classes;
};

void nll_loss(const Call& call) {
  static Kernel& kernel = real_program().kernel("nll_terms");
  const Likelihood loss(call, 0);
  const PinionTensor result = call.result(0);
  const PinionTensor total_weight = call.result(1);
  const PinionTensor terms = loss.per_sample ? result : call.temporary(result.type, loss.target);
  const PinionTensor weights = call.temporary(result.type, loss.target);
  kernel.launch(call.queue, items(terms.count), terms.address, weights.address, call.input(0),
                call.input(1), for_reading(loss.weight), terms.count, loss.classes, loss.ignored);
  if (loss.per_sample) {
    compute(call, "copy", total_weight, 0);
    return;
  }
  reduce(call, Fold::kSum, result, terms);
  reduce(call, Fold::kSum, total_weight, weights);
  if (loss.averaged) {
    compute(call, "aten::div.Tensor", result, result, total_weight);
  }
}

void nll_loss_backward(const Call& call) {
  static Kernel& kernel = real_program().kernel("nll_gradient");
  const Likelihood loss(call, 1);
  const void* divisor = loss.averaged ? call[6].tensor->address : nullptr;
  const Lanes lanes = lanes_for(call.queue.device, loss.classes);
  kernel.launch(call.queue, lanes.grid(loss.target.count), call.result().address, call.input(0),
                uint64_t{loss.per_sample}, for_reading(divisor), call.input(2),
                for_reading(loss.weight), loss.target.count, lanes, loss.ignored);
}

}  // namespace

void add_losses(Operators& operators) {
  operators.push_back(entry<mse_loss>("aten::mse_loss", kFloat));
  operators.push_back(entry<nll_loss>("aten::nll_loss_forward", kFloat, 0));
  operators.push_back(entry<nll_loss_backward>("aten::nll_loss_backward", kFloat, 0));
}

}  // namespace pinion::drivers::opencl::operators
